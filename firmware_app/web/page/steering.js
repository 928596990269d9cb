// Pause, home and nudge controls. Pause and Resume are separate buttons, so that a late or repeated tap cannot toggle.
const REPEAT_MS = 150; // the daemon times out a nudge that is not repeated
const HOLD_MS = 250;
const RAMP_MS = 1500;
const FINE_SPEED = 0.08; // fraction of the maximum nudge speed
let heldDirection = null;
let wasHeld = false;

getElement("pause").onclick = () => sendCommand("pause");
getElement("resume").onclick = () => sendCommand("resume");
getElement("home").onclick = () => sendCommand("home");
getElement("calibrate").onclick = () => sendCommand(displayedStatus.state === "calibrating" ? "pause" : "calibrate");

const scaleDirection = ({ right = 0, up = 0, zoom = 0 }, speed) => ({ right: right * speed, up: up * speed, zoom });

// Ramps up the speed while the button is held. Stops if another client sends a command.
async function repeatNudge(direction) {
  heldDirection = direction;
  wasHeld = false;
  await sleep(HOLD_MS);
  const startMs = performance.now();
  let sequenceFields = {};
  while (heldDirection === direction) {
    wasHeld = true;
    const speed = Math.min(FINE_SPEED + (performance.now() - startMs) / RAMP_MS, 1);
    const [result] = await Promise.all([sendCommand("nudge", { ...scaleDirection(direction, speed), ...sequenceFields }), sleep(REPEAT_MS)]);
    if (!result) return;
    sequenceFields = { after: result.number };
  }
  if (sequenceFields.after && !heldDirection) sendCommand("nudge", sequenceFields);
}

async function sendSingleNudge(direction) {
  const result = await sendCommand("nudge", scaleDirection(direction, FINE_SPEED));
  if (!result || !direction.zoom) return;
  await sleep(REPEAT_MS);
  sendCommand("nudge", { after: result.number });
}

const releaseHold = () => { heldDirection = null; };
for (const button of queryAll("[data-nudge]")) {
  const getDirection = () => JSON.parse(button.dataset.nudge);
  button.onpointerdown = (event) => { if (event.button === 0) repeatNudge(getDirection()); };
  button.onclick = (event) => { if (!(wasHeld && event.detail)) sendSingleNudge(getDirection()); };
  button.onpointerleave = releaseHold;
  button.oncontextmenu = (event) => event.preventDefault();
}
for (const name of ["pointerup", "pointercancel", "blur", "visibilitychange"]) addEventListener(name, releaseHold);
