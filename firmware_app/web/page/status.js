// Renders the status: headline, notices, faults, calibration progress and plots.
const STATE_COLOURS = { tracking: "#5fe078", recovering: "#ffc247", acquiring: "#ffc247", searching: "#ffc247", calibrating: "#8dbcff", waiting: "#b4bbc6", starting: "#b4bbc6" };
const HEADLINES = {
  starting: "Starting",
  waiting: "Waiting for you to choose",
  acquiring: "Looking for someone",
  recovering: "Lost sight for a moment",
  searching: "Searching",
  calibrating: "Calibrating",
  blind: "No picture from the camera",
  offline: "No connection",
  locked: "The token has changed",
};
const ACTIVITY_DESCRIPTIONS = { search: "Looking round.", find: "Finding its place in the room.", home: "At home, or on its way.", preset: "On a preset." };
const COMMAND_DESCRIPTIONS = { pause: "paused it", resume: "resumed it", home: "sent it home", preset: "chose a preset", aim: "aimed it", nudge: "moved it", follow: "chose a subject", "follow-identity": "chose a saved subject", auto: "let it choose", undo: "undid a choice", calibrate: "began a calibration" };
const AWAITED_HINTS = {
  remembered: "It follows nobody else. To release them, press Automatic or choose someone.",
  configured: "It follows nobody else. To release them, choose someone, or remove target.identity from the settings file.",
};
const CALIBRATION_RESULTS = { done: "Calibration is done and saved.", stopped: "Calibration was stopped. Nothing has changed.", failed: "Calibration failed." };
const PLOT_DURATION_S = 20;
const samples = [];
let lastCommandNumber = null;
let wasCalibrating = false;

function getHeadline() {
  if (displayedStatus.paused && displayedStatus.state in STATE_COLOURS && displayedStatus.state !== "calibrating") return "Paused";
  if (displayedStatus.awaited && displayedStatus.state === "acquiring") return `Waiting for the ${displayedStatus.awaited} subject`;
  return displayedStatus.state === "tracking" ? `Following ${displayedStatus.class ? `the ${displayedStatus.class}` : "your choice"}` : HEADLINES[displayedStatus.state];
}

function getStateDetail() {
  if (!(displayedStatus.state in STATE_COLOURS)) return "";
  if (displayedStatus.state === "calibrating") return `Now ${displayedStatus.activity}. Pause stops it.`;
  if (displayedStatus.head && !displayedStatus.connected) return "The head is not connected.";
  if (displayedStatus.limit && displayedStatus.limit !== "zoom") return `It can ${displayedStatus.limit} no further: that is its limit.`;
  if (displayedStatus.paused) return ACTIVITY_DESCRIPTIONS[displayedStatus.activity] ?? "Resume to follow again.";
  if (displayedStatus.state !== "tracking") return ACTIVITY_DESCRIPTIONS[displayedStatus.activity] ?? "";
  return displayedStatus.chosen ? "Because it was chosen by hand." : `Chosen automatically: ${displayedStatus.reason}.`;
}

function showNotice() {
  if (notice && performance.now() > notice.untilMs) notice = null;
  const fault = Object.values(displayedStatus.faults).find((text) => text !== getElement("overlay").textContent);
  const hint = displayedStatus.state in STATE_COLOURS ? (AWAITED_HINTS[displayedStatus.awaited] ?? "Tap someone to follow them.") : "";
  setText("notice-text", getText(notice?.text) ?? fault ?? hint);
  getElement("notice-text").className = notice?.kind ?? (fault ? "error" : "");
  getElement("undo").hidden = !notice?.undo;
}

function showFaults() {
  const faults = Object.values(displayedStatus.faults);
  setText("fault-count", `${faults.length || "No"} problem${faults.length === 1 ? "" : "s"}`);
  getElement("fault-count").disabled = !faults.length;
  if (faults.join("") !== getElement("faults").textContent) getElement("faults").replaceChildren(...faults.map((text) => createElement("li", {}, text)));
}

// Reports a command from another client, unless an error in the last second already did.
function showRemoteCommands() {
  if (!displayedStatus.order || pendingCommandCount) return;
  const isRemoteCommand = lastCommandNumber !== null && displayedStatus.order.number > Math.max(lastCommandNumber, ownCommandNumber);
  const hasRecentError = notice?.kind === "error" && notice.untilMs - NOTICE_DURATION_MS > performance.now() - 1000;
  if (isRemoteCommand && displayedStatus.order.do && !hasRecentError) notify(`Someone else ${COMMAND_DESCRIPTIONS[displayedStatus.order.do]}.`);
  lastCommandNumber = displayedStatus.order.number;
}

function showCalibration() {
  const isCalibrating = displayedStatus.state === "calibrating";
  const fault = displayedStatus.calibration_error ?? displayedStatus.faults.calibration;
  const outcome = [CALIBRATION_RESULTS[fault && displayedStatus.calibration ? "failed" : displayedStatus.calibration], fault].filter(Boolean).join(" ");
  const advice = displayedStatus.calibrated ? "It is calibrated." : "It is not calibrated, so it follows cautiously. Aim at a still scene first.";
  getElement("calibration").hidden = displayedStatus.head !== "motors";
  getElement("progress").value = isCalibrating ? displayedStatus.progress : Number(displayedStatus.calibration === "done");
  setText("calibrate", isCalibrating ? "Stop" : "Calibrate");
  setText("calibration-text", isCalibrating ? `Now ${displayedStatus.activity}. It takes about a minute.` : outcome || advice);
  if (wasCalibrating && !isCalibrating && outcome) notify(outcome, { kind: fault ? "error" : "info" });
  wasCalibrating = isCalibrating;
}

// Plots the samples' field `id` on the canvas `id`. The y axis ends at a multiple of `axisStep`.
function drawPlot(id, axisStep, format) {
  const canvas = getElement(id);
  const context = canvas.getContext("2d");
  const axisMax = axisStep * Math.max(1, ...samples.map((sample) => Math.ceil((sample[id] ?? 0) / axisStep)));
  const latest = samples.at(-1);
  const [left, right, topY, bottomY] = [76, canvas.width - 8, 14, canvas.height - 30];
  context.clearRect(0, 0, canvas.width, canvas.height);
  Object.assign(context, { font: "22px system-ui", fillStyle: "#b4bbc6", textBaseline: "middle", textAlign: "right" });
  for (const [value, y] of [[axisMax, topY], [0, bottomY]]) {
    context.fillText(format(value), left - 8, y);
    context.fillRect(left, y, right - left, 1);
  }
  context.fillText("now", right, bottomY + 18);
  context.textAlign = "left";
  context.fillText(`${PLOT_DURATION_S} s ago`, left, bottomY + 18);
  Object.assign(context, { lineWidth: 3, lineJoin: "round", strokeStyle: "#8dbcff" });
  context.beginPath();
  samples.forEach((sample, index) => {
    if (sample[id] == null) return;
    const x = right - ((right - left) * (latest.timeS - sample.timeS)) / PLOT_DURATION_S;
    context[samples[index - 1]?.[id] == null ? "moveTo" : "lineTo"](x, bottomY - ((bottomY - topY) * sample[id]) / axisMax);
  });
  context.stroke();
  canvas.parentElement.querySelector("output").value = latest[id] == null ? "" : format(latest[id]);
}

function showPlots() {
  const timeS = performance.now() / 1000;
  samples.push({ timeS, confidence: displayedStatus.box && displayedStatus.confidence, error: displayedStatus.error_deg && Math.hypot(...displayedStatus.error_deg) });
  while (samples[0].timeS < timeS - PLOT_DURATION_S) samples.shift();
  if (activeTab !== "settings") return;
  drawPlot("confidence", 1, (value) => `${Math.round(100 * value)}%`);
  drawPlot("error", 5, (value) => `${value.toFixed(1)}\u00b0`);
}

function showStatus() {
  const hasImage = displayedStatus.state in STATE_COLOURS && displayedStatus.state !== "starting";
  setText("state", getHeadline());
  setText("state-detail", getStateDetail());
  getElement("state").style.setProperty("--state-colour", getHeadline() === "Paused" ? "#eef0f3" : (STATE_COLOURS[displayedStatus.state] ?? ""));
  getElement("pause").disabled = displayedStatus.head === null || displayedStatus.state === "locked";
  getElement("resume").disabled = !displayedStatus.paused;
  getElement("pause").classList.toggle("primary", !displayedStatus.paused);
  getElement("resume").classList.toggle("primary", Boolean(displayedStatus.paused));
  getElement("automatic").disabled = !hasImage || !(displayedStatus.everyone || displayedStatus.awaited);
  getElement("draw-box").disabled = !hasImage;
  getElement("no-head").hidden = displayedStatus.head !== null;
  for (const control of queryAll("[data-needs-head]")) control.disabled = !(hasImage && displayedStatus.connected);
  if ("zooms" in displayedStatus) for (const button of queryAll("[data-zoom]")) button.hidden = !displayedStatus.zooms;
  showRemoteCommands();
  setText("shot-hint", explainShot());
  showCalibration();
  showFaults();
  showNotice();
  showPlots();
}

getElement("fault-count").onclick = () => getElement("fault-dialog").showModal();
getElement("undo").onclick = () => {
  const { undo } = notice;
  notice = null;
  undo();
};
