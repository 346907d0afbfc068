"""Series to forecast: tables whose rows follow each other in time."""
