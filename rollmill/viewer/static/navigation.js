// The address holds all of a view's state, so that it can be shared, reloaded and gone back to.

export function address(path, params = {}) {
  const given = Object.entries(params).filter(([, value]) => value != null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export function go(url, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", url);
  refresh();
}

export function refresh() {
  dispatchEvent(new PopStateEvent("popstate"));
}

/** Changes parameters of the address without showing the page again. */
export function remember(changes) {
  const params = Object.fromEntries(new URLSearchParams(location.search));
  const url = address(location.pathname, { ...params, ...changes });
  if (url !== location.pathname + location.search) history.replaceState(null, "", url);
}

/** The parameters that define a list of episodes, which the pages opened from it keep. */
export function listOf({ search, dataset, outcome, where, sort }) {
  return { search, dataset, outcome, where, sort };
}
