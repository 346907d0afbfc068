// The path prefix under which a proxy serves the dashboard, such as "/normlab". Usually empty.
// Every address that a script spells out begins with it. Those that come from the page already do.

export const { root } = document.documentElement.dataset;
