// Starts Swagger UI from a file, where FastAPI's own page would use an inline script.

import { root } from "./root.js";

SwaggerUIBundle({ url: `${root}/openapi.json`, dom_id: "#swagger", deepLinking: true, validatorUrl: null });
