// The live image, its overlays, and target selection.
const liveCanvas = getElement("live-image");
const TAP_MARGIN_PX = 14; // in screen pixels
let bitmap = null;

// Source pixels per canvas pixel.
const getSourceScale = () => (displayedStatus.size?.[0] ?? liveCanvas.width) / liveCanvas.width;

// Intersection area as a fraction of the larger box's area.
function computeOverlap([x0, y0, w0, h0], [x1, y1, w1, h1]) {
  const computeIntersection = (a, aSize, b, bSize) => Math.max(Math.min(a + aSize, b + bSize) - Math.max(a, b), 0);
  return (computeIntersection(x0, w0, x1, w1) * computeIntersection(y0, h0, y1, h1)) / Math.max(w0 * h0, w1 * h1);
}

function drawShot() {
  getElement("shot-frame").hidden = !displayedStatus.crop;
  if (!displayedStatus.crop) return;
  const shot = getElement("shot");
  shot.width = 640;
  shot.height = (640 * displayedStatus.crop[3]) / displayedStatus.crop[2];
  shot.getContext("2d").drawImage(bitmap, ...displayedStatus.crop.map((px) => px / getSourceScale()), 0, 0, shot.width, shot.height);
}

function drawLiveImage() {
  if (!bitmap) return;
  liveCanvas.width = bitmap.width;
  liveCanvas.height = bitmap.height;
  const context = liveCanvas.getContext("2d");
  context.drawImage(bitmap, 0, 0);
  if (!displayedStatus.size) return;
  drawShot();
  const screenPixelSize = getSourceScale() / getDisplayScale(liveCanvas);
  context.scale(1 / getSourceScale(), 1 / getSourceScale());
  if (displayedStatus.crop) { // dim the area outside the output crop
    context.fillStyle = "#0007";
    context.rect(0, 0, ...displayedStatus.size);
    context.rect(...displayedStatus.crop);
    context.fill("evenodd");
  }
  const subject = displayedStatus.state !== "searching" && displayedStatus.box;
  Object.assign(context, { lineWidth: 1.5 * screenPixelSize, strokeStyle: "#fff" });
  context.setLineDash([5 * screenPixelSize, 4 * screenPixelSize]);
  for (const { box } of displayedStatus.everyone ?? []) if (!subject || computeOverlap(box, subject) < 0.4) context.strokeRect(...box);
  context.setLineDash([]);
  context.lineWidth = 2.5 * screenPixelSize;
  if (selectionGesture.box) context.strokeRect(...selectionGesture.box.map((px) => px * getSourceScale()));
  context.strokeStyle = STATE_COLOURS[displayedStatus.state] ?? "#ff8a80";
  if (subject) context.strokeRect(...subject);
}

async function selectTarget(name, fields, text) {
  const wasPaused = displayedStatus.paused;
  const undo = async () => {
    if (wasPaused) await sendCommand("pause");
    if (await sendCommand("undo")) notify("Back to how it was.");
  };
  if (await sendCommand(name, fields)) notify(text, { undo });
}

function handleImageTap(point) {
  const [x, y] = point.map((px) => px * getSourceScale());
  const margin = (TAP_MARGIN_PX * getSourceScale()) / getDisplayScale(liveCanvas);
  const containsTap = ([left, top, w, h]) => x > left - margin && x < left + w + margin && y > top - margin && y < top + h + margin;
  if (displayedStatus.everyone) {
    const boxes = [...displayedStatus.everyone.map(({ box }) => box), ...(displayedStatus.state === "tracking" ? [displayedStatus.box] : [])];
    const [box] = boxes.filter(containsTap).sort((a, b) => a[2] * a[3] - b[2] * b[3]);
    if (!box) return notify("Nobody is there. To follow something else, press Draw a box.");
    const clampToCentre = (position, start, side) => clamp(position, start + 0.3 * side, start + 0.7 * side);
    point = [clamp(clampToCentre(x, box[0], box[2]), 0, displayedStatus.size[0]), clamp(clampToCentre(y, box[1], box[3]), 0, displayedStatus.size[1])];
  } else {
    point = [x, y];
  }
  selectTarget("follow", { frame: displayedStatus.frame, point }, "Following your choice.");
}

const selectionGesture = bindGestures(liveCanvas, getElement("draw-box"), {
  onTap: handleImageTap,
  onBox: (box) => selectTarget("follow", { frame: displayedStatus.frame, box: box.map((px) => px * getSourceScale()) }, "Following what is in your box."),
  onChange: drawLiveImage,
  mouseAlwaysDraws: true,
});
getElement("automatic").onclick = () => selectTarget("auto", {}, "It is choosing for itself.");

// Returns [bitmap, status], or [null, status, errorMessage] if there is no image.
async function fetchFrame() {
  try {
    const retain = selectionGesture.box ? `&retain=${displayedStatus.frame}` : "";
    const response = await sendRequest(`snapshot.jpg?reduced&everyone&after=${latestStatus.frame}${retain}`);
    if (response.ok) return [await createImageBitmap(await response.blob()), JSON.parse(response.headers.get("Followcam-Status"))];
    if (response.status === 401) return [null, { ...displayedStatus, state: "locked", faults: {} }, "Ask for the camera's new link."];
    const status = await (await sendRequest("status")).json();
    return [null, status, status.faults.camera ?? (await response.json()).error];
  } catch {
    return [null, { ...displayedStatus, state: "offline", frame: -1, faults: {} }, "Trying to reach the camera again."];
  }
}

// Keeps one request in flight, so that a slow link lowers the frame rate and adds no latency.
async function pollFrames() {
  for (;;) {
    while (document.hidden) await sleep(300);
    const [newBitmap, status, errorMessage] = await fetchFrame();
    latestStatus = status;
    if (newBitmap && selectionGesture.box) { // freeze the image, so that the box refers to the displayed frame
      newBitmap.close();
      continue;
    }
    displayedStatus = status;
    if (newBitmap) bitmap?.close();
    bitmap = newBitmap ?? bitmap;
    getElement("images").classList.toggle("stale", !newBitmap);
    getElement("overlay").hidden = Boolean(newBitmap);
    setText("overlay", errorMessage ?? "");
    drawLiveImage();
    showStatus();
    if (!newBitmap) await sleep(500);
  }
}
