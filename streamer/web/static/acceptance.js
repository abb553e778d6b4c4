// The controls that accept a change as normal and undo an acceptance. Only actions that the worker permits are shown.

const confirmDialog = document.getElementById("confirm");
const tokenInput = document.getElementById("token");

function createAcceptanceControls(view) {
  const { selectedSubject: subject, status } = view;
  const acceptedAt = Math.max(0, ...subject.verdicts.map((verdict) => verdict.accepted_at));
  if (!view.isLive || (!subject.firingVerdicts.length && !acceptedAt)) return null;
  const boundMessages = subject.firingVerdicts
    .filter((verdict) => (verdict.incidents.at(-1).floor ?? verdict.incidents.at(-1).ceiling) != null)
    .map(
      (verdict) =>
        `${formatMetricName(verdict.metric)} is ${describeDeviation(verdict)}. ` +
        (verdict.drift < 0
          ? "Accepting cannot end that: raise the metric, or lower the setting drift_floor. "
          : "Accepting cannot end that: lower the metric, or raise the setting drift_ceiling. "),
    );
  const hasAcceptableIncident = subject.firingVerdicts.length > boundMessages.length;
  const isWritable = status.accepting !== "off" && !view.isDisconnected;
  const confirmAccept = () =>
    openConfirmDialog(
      view,
      "accept",
      "Accept",
      `Make the current level of ${subject.name} its baseline? This resolves its incidents. ${boundMessages.join("")}`,
    );
  const confirmUndo = () =>
    openConfirmDialog(
      view,
      "undo",
      "Undo",
      `Undo the acceptance of ${subject.name}? This restores the earlier baseline, so its incidents may reopen.`,
    );
  return createHtml(
    "div",
    { id: "acceptance" },
    hasAcceptableIncident && isWritable && createHtml("button", { click: confirmAccept }, "Accept as normal"),
    hasAcceptableIncident &&
      status.accepting === "off" &&
      createMutedText("To accept a change, start the worker with STREAMER_ACCEPT_TOKEN."),
    boundMessages.map((message) => createMutedText(message)),
    acceptedAt > 0 && createMutedText(`Accepted as normal on ${formatTimestamp(acceptedAt)} UTC.`),
    acceptedAt > 0 && isWritable && createHtml("button", { click: confirmUndo }, "Undo acceptance"),
  );
}

/**
 * Asks `question`, and on confirmation posts the selected subject to api/`endpoint`.
 * The token is stored only in its input, so the user enters it once and it is discarded with the page.
 */
function openConfirmDialog({ selectedSubject: subject, status }, endpoint, submitLabel, question) {
  const form = confirmDialog.querySelector("form");
  const body = JSON.stringify({ labels: subject.labels, metric: subject.key === POPULATION ? POPULATION : null });
  setChildrenById("confirm-question", question);
  setChildrenById("confirm-error");
  setChildrenById("confirm-submit", submitLabel);
  tokenInput.required = status.accepting === "token";
  tokenInput.parentElement.hidden = !tokenInput.required;
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    try {
      const headers = { "Content-Type": "application/json" };
      if (tokenInput.required) headers["X-Streamer-Token"] = tokenInput.value.trim();
      const signal = AbortSignal.timeout(CHANGE_TIMEOUT_MS);
      await fetchJson(`api/${endpoint}`, { method: "POST", headers, body, signal });
      confirmDialog.close();
      // Pin the subject in the URL. Otherwise the selection would move to whichever subject is now the most urgent.
      updateParams({ segment: subject.key });
      await refreshStatus();
      document.querySelector("#acceptance button")?.focus();
      setTimeout(refreshStatus, SECOND_MS); // The worker may publish its next report shortly after it responds.
    } catch (error) {
      setChildrenById("confirm-error", `Failed: ${error.message}`);
    }
    form.ariaBusy = null;
  };
  confirmDialog.showModal();
  const needsToken = tokenInput.required && !tokenInput.value;
  (needsToken ? tokenInput : document.getElementById("confirm-submit")).focus();
}

document.getElementById("confirm-cancel").onclick = () => confirmDialog.close();
