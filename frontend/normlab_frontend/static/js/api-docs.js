// Starts Swagger UI from a file, where FastAPI's own page would use an inline script.

SwaggerUIBundle({ url: "/openapi.json", dom_id: "#swagger", deepLinking: true, validatorUrl: null });
