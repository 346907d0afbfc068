"""Users' data: read once, checked, split, and stored in a form that training maps into memory."""
