"""What `normlab.diagnose` returns, as text and as a page."""
