// The panel with an incident's cause, and the table of a subject's incidents.

const MAX_CAUSE_ITEMS = 7;

/**
 * Returns { name, value } for each contribution to the incident's deviation. Only for novelty is the change within
 * the models split further. A value that violates a bound but has not moved has no contributions.
 */
function listContributions(incident, metricName) {
  const { cause, expected } = incident;
  if (!cause || [POPULATION, TRAFFIC].includes(metricName) || getIncidentBound(incident)?.value === expected) return [];
  const trafficContribution = { name: "Traffic moved between models", value: cause.from_traffic };
  if (metricName !== "novelty")
    return [{ name: "A change within the models", value: cause.from_items }, trafficContribution];
  return [
    { name: "Different items served", value: cause.from_items },
    { name: "Items' popularity changed", value: cause.from_popularity },
    trafficContribution,
  ];
}

function createCausePanel(incident, unit) {
  const { cause } = incident;
  const contributions = listContributions(incident, incident.metric);
  const values = contributions.map(({ value }) => value);
  const maxMagnitude = Math.max(...values.map(Math.abs));
  const formatValue = makeFormatter([maxMagnitude], "+");
  const createContributionMeter = (value) => {
    const opposesTotal = value * sum(values) < 0;
    return createMeter([
      opposesTotal ? "unknown" : getSeverityColorClass(incident.severity),
      Math.abs(value) / maxMagnitude,
    ]);
  };
  const itemRows = cause.items
    .slice(0, MAX_CAUSE_ITEMS)
    .map((shift) => [
      shift.title ? `${shift.title} (${shift.item})` : shift.item,
      formatPercent(shift.share_before, 1),
      formatPercent(shift.share_now, 1),
    ]);
  return createHtml(
    "div",
    { class: "cause" },
    createHtml(
      "h3",
      {},
      "Cause ",
      incident.end != null && createMutedText(`of the incident of ${formatTimestamp(incident.start)}`),
    ),
    maxMagnitude > 0 &&
      createTable(
        [`Change in ${formatMetricName(incident.metric).toLowerCase()}`, "", capitalize(unit || "size")],
        contributions.map(({ name, value }) => [name, createContributionMeter(value), formatValue(value)]),
      ),
    cause.remarks.map((remark) => createHtml("p", { class: "colored warning" }, remark)),
    itemRows.length > 0 &&
      createTable(["Share of served items", "Before", incident.end == null ? "Now" : "During"], itemRows),
  );
}

/** Returns text such as "Novelty down". */
function nameIncident(incident) {
  const title = formatMetricName(incident.metric);
  const bound = getIncidentBound(incident);
  if (bound) return `${title} ${bound.side} its ${bound.name}`;
  return capitalize(nameOutage(incident) ?? `${title} ${incident.direction < 0 ? "down" : "up"}`);
}

function createIncidentTable({ selectedSubject: { incidents }, status }) {
  const formatValue = makeFormatter(incidents.flatMap(({ value, expected }) => [value, expected]));
  const rows = incidents.map((incident) => [
    nameIncident(incident),
    createColoredText(getSeverityColorClass(incident.severity), formatSeverity(incident.severity)),
    `${formatDate(incident.start)} ${formatTimeOfDay(incident.start)}`,
    formatDuration((incident.end ?? status.clock) - incident.start),
    incident.end == null ? "open" : incident.accepted ? "accepted" : "resolved",
    formatValue(incident.value),
    formatValue(getIncidentBound(incident)?.value ?? incident.expected),
    createHtml("button", { click: () => updateParams({ incident: incident.key, metric: null, range: null }) }, "Show"),
  ]);
  return createHtml(
    "div",
    { id: "incidents" },
    createWideTable(["Incident", "Severity", "Began (UTC)", "Lasted", "State", "Value", "Expected", ""], rows),
  );
}
