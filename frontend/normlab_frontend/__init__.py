"""The templates, scripts and styles of the dashboard."""
