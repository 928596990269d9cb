// Entry point: tab navigation and the polling loops.
function openTab(name) {
  activeTab = name;
  for (const button of queryAll("[role=tab]")) {
    const panel = button.getAttribute("aria-controls");
    button.setAttribute("aria-selected", panel === name);
    getElement(panel).hidden = panel !== name;
  }
  tabOpenHandlers[name]();
}

async function pollZoneMap() {
  for (;;) {
    await refreshZoneMap();
    await sleep("home" in zoneMap.presets || displayedStatus.head === null ? ZONE_MAP_POLL_MS : 200);
  }
}

for (const button of queryAll("[role=tab]")) button.onclick = () => openTab(button.getAttribute("aria-controls"));
openTab("steer");
pollFrames();
pollZoneMap();
pollArchive();
