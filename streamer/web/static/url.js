// The URL's fragment holds the full view state, as in #model=als&surface=home&view.range=24h.
// A label's name has no dot, so it cannot collide with a view parameter.

const VIEW_PARAM_PREFIX = "view.";
const ALL_LISTS_KEY = "all";

/** Returns the key of the subject with `labels`. The labels are sorted, so their order in a URL does not matter. */
function makeSubjectKey(labels) {
  const sortedLabels = new URLSearchParams(labels);
  sortedLabels.sort();
  return sortedLabels.toString() || ALL_LISTS_KEY;
}

/** Returns the view parameters without their prefix, and `segment`: a subject's key, or undefined if none is named. */
function parseUrlParams() {
  const entries = [...new URLSearchParams(location.hash.slice(1))];
  const labels = entries.filter(([name]) => !name.startsWith(VIEW_PARAM_PREFIX));
  const viewParams = Object.fromEntries(
    entries
      .filter(([name]) => name.startsWith(VIEW_PARAM_PREFIX))
      .map(([name, value]) => [name.slice(VIEW_PARAM_PREFIX.length), value]),
  );
  // #population and #all are parsed as a label with an empty value.
  const reservedKey = [POPULATION, ALL_LISTS_KEY].find((key) => makeSubjectKey(labels) === `${key}=`);
  return { ...viewParams, segment: labels.length ? (reservedKey ?? makeSubjectKey(labels)) : undefined };
}

/** The inverse of `parseUrlParams`. A parameter with a falsy value is omitted. */
function formatUrlFragment({ segment, ...viewParams }) {
  const entries = Object.entries(viewParams)
    .filter(([, value]) => value)
    .map(([name, value]) => [VIEW_PARAM_PREFIX + name, value]);
  return `#${[segment, new URLSearchParams(entries).toString()].filter(Boolean).join("&")}`;
}

/** Returns a link to the subject with `key`, which keeps every view parameter but the incident. */
const formatSubjectUrl = ({ params }, key) => formatUrlFragment({ ...params, segment: key, incident: null });
