"use strict";
// Shared state and helpers. __init__.py concatenates the scripts, so they share one global scope.
const token = new URLSearchParams(location.search).get("token")?.trim();
const clientId = crypto.getRandomValues(new Uint32Array(2)).join("-");
const getElement = (id) => document.getElementById(id);
const queryAll = (selector) => [...document.querySelectorAll(selector)];
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
const formatName = (name) => name.replaceAll("_", " ");
const addToken = (path) => `${path.slice(1)}?token=${encodeURIComponent(token)}`;
const NOTICE_DURATION_MS = 8000;

let displayedStatus = { state: "starting", frame: -1, faults: {} }; // of the frame on screen
let latestStatus = displayedStatus; // newer only while a box is drawn on a frozen frame
let ownCommandNumber = 0; // sequence number of this page's last command
let pendingCommandCount = 0;
let notice = null;
let activeTab = null;
const tabOpenHandlers = {}; // by tab name

function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

const getText = (text) => (typeof text === "function" ? text() : text);

// Skips unchanged text, which a screen reader would announce again.
function setText(id, text) {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;
}

// Shows a notice. `text` may be a function, which is evaluated again at each status update.
function notify(text, { kind = "info", undo = null } = {}) {
  notice = { text, kind, undo, untilMs: performance.now() + NOTICE_DURATION_MS };
  showNotice();
}

function sendRequest(path, options = {}) {
  const headers = { Authorization: `Bearer ${token}` };
  return fetch(`api/${path}`, { headers, signal: AbortSignal.timeout(5000), ...options });
}

// Returns the JSON response. On failure, shows the error and returns null.
async function callApi(path, method = "GET", fields = undefined) {
  try {
    const response = await sendRequest(path, { method, body: JSON.stringify(fields) });
    const result = await response.json();
    if (response.ok) return result;
    notify(result.error, { kind: "error" });
  } catch {
    notify("That did not reach the camera. Try again.", { kind: "error" });
  }
  return null;
}

// Adds the latest known clock and sequence number, so that the daemon can reject a stale command.
async function sendCommand(name, fields = {}) {
  const after = Math.max(ownCommandNumber, latestStatus.order?.number ?? 0);
  pendingCommandCount += 1;
  const result = await callApi(name, "POST", { clock_s: latestStatus.clock_s, after, client: clientId, ...fields });
  pendingCommandCount -= 1;
  if (result) ownCommandNumber = Math.max(ownCommandNumber, result.number);
  if (result && notice?.kind === "error") notice = null;
  return result;
}

// The pointer's position in canvas pixels, for a canvas with `object-fit: contain`.
function getCanvasPoint(canvas, event) {
  const box = canvas.getBoundingClientRect();
  const scale = getDisplayScale(canvas);
  const toCanvasAxis = (position, start, side, size) => clamp((position - start - side / 2) / scale + size / 2, 0, size);
  return [toCanvasAxis(event.clientX, box.x, box.width, canvas.width), toCanvasAxis(event.clientY, box.y, box.height, canvas.height)];
}

const getDisplayScale = (canvas) => Math.min(canvas.clientWidth / canvas.width, canvas.clientHeight / canvas.height) || 1;
const getBoundingBox = ([x0, y0], [x1, y1]) => [Math.min(x0, x1), Math.min(y0, y1), Math.abs(x1 - x0), Math.abs(y1 - y0)];

// Recognizes taps and dragged boxes. Touch draws only while `button` is pressed, so that scroll and pinch still work.
function bindGestures(canvas, button, { onTap, onBox, onChange, mouseAlwaysDraws }) {
  const gesture = { box: null };
  let startPoint = null;
  let wasDragged = false;
  const setDrawing = (isOn) => {
    button.setAttribute("aria-pressed", isOn);
    canvas.classList.toggle("drawing", isOn);
  };
  const cancel = () => { startPoint = gesture.box = null; };
  button.onclick = () => setDrawing(!canvas.classList.contains("drawing"));
  canvas.onpointerdown = (event) => {
    cancel();
    wasDragged = false;
    const canDraw = canvas.classList.contains("drawing") || (mouseAlwaysDraws && event.pointerType === "mouse");
    if (!canDraw || !event.isPrimary || event.button !== 0) return;
    canvas.setPointerCapture(event.pointerId);
    startPoint = getCanvasPoint(canvas, event);
  };
  canvas.onpointermove = (event) => {
    if (!startPoint) return;
    const draggedBox = getBoundingBox(startPoint, getCanvasPoint(canvas, event));
    wasDragged ||= Math.max(draggedBox[2], draggedBox[3]) * getDisplayScale(canvas) > 10;
    gesture.box = wasDragged ? draggedBox : null;
    onChange();
  };
  canvas.onpointerup = () => {
    if (gesture.box && Math.min(gesture.box[2], gesture.box[3]) * getDisplayScale(canvas) > 6) {
      onBox(gesture.box);
      setDrawing(false);
    }
    cancel();
  };
  canvas.onpointercancel = cancel;
  canvas.onclick = (event) => {
    if (!wasDragged && !canvas.classList.contains("drawing")) onTap(getCanvasPoint(canvas, event));
  };
  return gesture;
}
