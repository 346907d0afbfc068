"""The service over HTTP: the REST API, the dashboard, and the server that runs both."""
