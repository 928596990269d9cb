// Presets and zones, and the panorama on which they are edited.
const panorama = getElement("panorama");
const ZONE_KINDS = {
  take: { name: "stage", colour: "#5fe078", description: "pick new subjects only here" },
  never: { name: "ignored", colour: "#ff8a80", description: "never follow here" },
  fixed: { name: "fixed", colour: "#8dbcff", description: "hold a preset here" },
};
const BUILT_IN_PRESETS = new Map([["home", "This view is now home."], ["wide", "This view is now the wide preset."]]);
const ZONE_MAP_POLL_MS = 2000;
let zoneMap = { presets: {}, zones: {}, saved: { presets: [], zones: [] } };
let panoramaBitmap = null;
let pixelToPose = null; // 2x3 affine matrix from panorama pixels to pan and tilt in degrees

const toPose = ([x, y]) => pixelToPose.map(([a, b, c]) => a * x + b * y + c);

function toPanoramaPoint(pan, tilt) {
  const [[a, b, c], [d, e, f]] = pixelToPose;
  return [e * (pan - c) - b * (tilt - f), a * (tilt - f) - d * (pan - c)].map((value) => value / (a * e - b * d));
}

function drawPanorama() {
  if (!panoramaBitmap) return;
  panorama.width = panoramaBitmap.width;
  panorama.height = panoramaBitmap.height;
  const context = panorama.getContext("2d");
  const screenPixelSize = 1 / getDisplayScale(panorama);
  context.drawImage(panoramaBitmap, 0, 0);
  Object.assign(context, { lineWidth: 2 * screenPixelSize, font: `600 ${12 * screenPixelSize}px system-ui`, shadowColor: "#000", shadowBlur: 3 * screenPixelSize });
  for (const [name, zone] of Object.entries(zoneMap.zones)) {
    const corners = [0, 1].map((end) => toPanoramaPoint(zone.pan_deg[end], zone.tilt_deg[end]));
    const box = getBoundingBox(...corners.map(([x, y]) => [clamp(x, 0, panoramaBitmap.width), clamp(y, 0, panoramaBitmap.height)]));
    context.strokeStyle = context.fillStyle = ZONE_KINDS[zone.kind].colour;
    context.strokeRect(...box);
    context.fillText(formatName(name), box[0] + 4 * screenPixelSize, box[1] + 14 * screenPixelSize);
  }
  context.strokeStyle = context.fillStyle = "#fff";
  for (const [name, preset] of Object.entries(zoneMap.presets)) {
    if (name !== "wide") context.fillText(`\u2022 ${formatName(name)}`, ...toPanoramaPoint(preset.pan_deg, preset.tilt_deg));
  }
  if (zoneGesture.box) context.strokeRect(...zoneGesture.box);
}

// Only saved entries can be deleted; the others come from the settings file.
function createZoneMapRow(kind, name, description, action = "Delete", confirmation = "Deleted.") {
  const isSaved = zoneMap.saved[`${kind}s`].includes(name);
  const row = createElement("li", {}, createElement("span", {}, `${formatName(name)}: ${description}${isSaved ? "" : ", from the settings file"}`));
  if (isSaved) row.append(createElement("button", { ariaLabel: `${action} ${formatName(name)}`, onclick: () => editZoneMap(kind, name, "delete", {}, confirmation) }, action));
  return row;
}

const normalizeName = (name) => name.trim().toLowerCase().normalize("NFC").replace(/[\p{Zs}-]/gu, "_");

function showZoneMap() {
  const presets = Object.keys(zoneMap.presets).filter((name) => name !== "home");
  getElement("presets").replaceChildren(...presets.map((name) => createElement("button", { onclick: () => sendCommand("preset", { name }) }, formatName(name))));
  const userPresets = presets.filter((name) => name !== "wide");
  const changedBuiltIns = zoneMap.saved.presets.filter((name) => BUILT_IN_PRESETS.has(name));
  getElement("zone-map-list").replaceChildren(
    ...Object.entries(zoneMap.zones).map(([name, zone]) => createZoneMapRow("zone", name, ZONE_KINDS[zone.kind].description)),
    ...changedBuiltIns.map((name) => createZoneMapRow("preset", name, "changed to your view", "Reset", "Reset.")),
    ...userPresets.map((name) => createZoneMapRow("preset", name, "a preset")),
  );
  const selectedKind = getElement("zone-kind").value || "take";
  getElement("zone-kind").replaceChildren(
    new Option("Stage: pick new subjects only here", "take"),
    new Option("Never follow here", "never"),
    ...userPresets.map((name) => new Option(`Hold ${formatName(name)} here`, `fixed ${name}`)),
  );
  getElement("zone-kind").value = selectedKind;
  getElement("zone-kind").value ||= "take";
}

async function refreshZoneMap() {
  if (!displayedStatus.head || document.hidden) return;
  try {
    const latest = await (await sendRequest("room")).json();
    if (latest.presets && JSON.stringify(latest) !== JSON.stringify(zoneMap)) {
      zoneMap = latest;
      showZoneMap();
      drawPanorama();
    }
    const response = activeTab === "zone-map" && (await sendRequest("panorama.jpg"));
    const newBitmap = response.ok && (await createImageBitmap(await response.blob()));
    if (!newBitmap || (panoramaBitmap && panorama.classList.contains("drawing"))) return; // frozen while a zone is drawn
    panoramaBitmap?.close();
    panoramaBitmap = newBitmap;
    pixelToPose = JSON.parse(response.headers.get("Followcam-Pose"));
    drawPanorama();
  } catch {
    // The headline reports a lost connection.
  }
}

// Applies `action` ("set" or "delete") to a preset or zone, and offers to restore the previous entry.
async function editZoneMap(kind, name, action, fields, text) {
  const key = normalizeName(name);
  const previous = zoneMap.saved[`${kind}s`].includes(key) && zoneMap[`${kind}s`][key];
  const finishEdit = async (result, message, undo) => {
    if (result) notify(message, { undo });
    await sleep(250); // the daemon applies the command at the next frame
    refreshZoneMap();
    return result;
  };
  const undo = async () => finishEdit(await (previous ? sendCommand(`set-${kind}`, { name, [kind]: previous }) : sendCommand(`delete-${kind}`, { name })), "Put back.");
  return finishEdit(await sendCommand(`${action}-${kind}`, { name, ...fields }), text, undo);
}

function savePreset(name) {
  const builtIn = BUILT_IN_PRESETS.get(normalizeName(name));
  return editZoneMap("preset", name, "set", {}, builtIn ? `${builtIn} It can be reset under Room.` : `Saved the preset ${name}.`);
}

function saveZone([x, y, w, h]) {
  if (!pixelToPose) return;
  const [kind, preset] = getElement("zone-kind").value.split(" ");
  const corners = [toPose([x, y]), toPose([x + w, y + h])];
  const [pan_deg, tilt_deg] = [0, 1].map((axis) => corners.map((pose) => Math.round(10 * pose[axis]) / 10).sort((a, b) => a - b));
  const stem = preset?.slice(0, 36) ?? ZONE_KINDS[kind].name;
  let name = stem;
  for (let number = 2; name in zoneMap.zones; number += 1) name = `${stem}_${number}`;
  editZoneMap("zone", name, "set", { zone: { kind, preset, pan_deg, tilt_deg } }, `Saved the zone ${formatName(name)}.`);
}

function aimAtPoint(point) {
  if (!pixelToPose) return;
  const [pan_deg, tilt_deg] = toPose(point);
  const zoom = displayedStatus.head === "digital" ? Math.max(displayedStatus.zoom, 1.5) : null; // a full-frame crop cannot pan
  sendCommand("aim", { preset: { pan_deg, tilt_deg, zoom } });
}

const zoneGesture = bindGestures(panorama, getElement("draw-zone"), { onTap: aimAtPoint, onBox: saveZone, onChange: drawPanorama });
getElement("set-home").onclick = () => savePreset("home");
getElement("new-preset").onsubmit = async (event) => {
  event.preventDefault();
  const name = event.target.elements.title.value;
  if (await savePreset(name)) event.target.reset();
};
setText("zone-map-hint", "Tap to aim there. The picture fills in as the camera looks round. To mark a zone, press Draw zone and drag.");
tabOpenHandlers["zone-map"] = refreshZoneMap;
