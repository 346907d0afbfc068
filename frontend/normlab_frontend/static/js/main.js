// Every page works from the server's HTML. These modules keep it current and make its controls act.

import "./actions.js";
import "./charts/layer-charts.js";
import "./charts/run-curve.js";
import "./controls.js";
import "./labels.js";
import "./live.js";
import "./navigation.js";
import "./selection.js";
