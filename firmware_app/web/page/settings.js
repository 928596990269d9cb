// The settings form. The daemon validates and stores the values.
const form = getElement("preferences");
const PROFILE_HINTS = {
  presenter: "Follows a person in a calm waist shot. It never searches, and waits on the wide preset.",
  visitor: "Follows cats, dogs and birds that move, one after another. For people too, add person under Follow.",
  robot: "Follows one person tightly, and never changes to another.",
};
// The settings that a profile resets, each with a formatter for its value.
const PROFILE_SETTINGS = {
  "target.class": (classes) => `Follow to ${classes.join(", ") || "only what you tap"}`,
  "target.moving_only": (isOn) => `Only what moves to ${isOn ? "on" : "off"}`,
  "framing.shot": (shot) => `Shot to ${document.querySelector(`[data-shot=${shot}]`).textContent}`,
  "framing.tightness": (tightness) => `Calm or tight to ${Math.round(100 * tightness)}%`,
};
let preferences = {};

function showPreferences(result) {
  preferences = result?.settings ?? preferences;
  for (const field of form.elements) {
    const value = preferences[field.name];
    if (field.type === "checkbox") field.checked = value;
    else field.value = Array.isArray(value) ? value.join(", ") : (value ?? "");
  }
  for (const button of queryAll("[data-shot]")) button.setAttribute("aria-pressed", button.dataset.shot === preferences["framing.shot"]);
  setText("profile-hint", PROFILE_HINTS[preferences.profile] ?? "Choosing a use resets the shot, and the next three settings.");
  if (result) getElement("classes").replaceChildren(...result.classes.map((name) => new Option(name)));
}

// Why the chosen shot is not the one being shown, or "" if nothing prevents it.
function explainShot() {
  if (!(displayedStatus.state in STATE_COLOURS) || displayedStatus.state === "starting") return "";
  if (displayedStatus.head === null) return "With no head, the shot does not change the picture.";
  if (displayedStatus.paused) return "It is paused. The shot applies when you press Resume.";
  if (displayedStatus.state !== "tracking") return "The shot applies when it follows someone.";
  if (displayedStatus.activity === "preset") return "The shot applies when the subject leaves this preset's zone.";
  if (preferences["framing.shot"] === "auto") return "";
  if (!displayedStatus.zooms) return "With no zoom, it can only place the subject.";
  return displayedStatus.limit === "zoom" ? "It can go no closer: the picture is at its enlargement limit." : "";
}

async function saveSettings(changes) {
  const result = await callApi("settings", "POST", changes);
  showPreferences(result);
  return result;
}

// Reports every setting that the profile reset, and offers to restore them.
async function saveProfile(profile) {
  const previous = (await callApi("settings"))?.settings; // another user may have changed them
  if (!previous) return showPreferences(null);
  if (!(await saveSettings({ profile }))) return;
  const names = Object.keys(PROFILE_SETTINGS);
  const resets = names.filter((name) => String(previous[name]) !== String(preferences[name])).map((name) => PROFILE_SETTINGS[name](preferences[name]));
  const undo = async () => {
    if (await saveSettings(Object.fromEntries(["profile", ...names].map((name) => [name, previous[name]])))) notify("Back to how it was.");
  };
  notify(resets.length ? `Saved. That reset ${resets.join("; ")}.` : "Saved.", { undo });
}

async function savePreference(name, value) {
  if (name === "profile") return saveProfile(value);
  if (await saveSettings({ [name]: value })) notify(name === "framing.shot" ? () => `Saved. ${explainShot()}` : "Saved.");
}

form.onsubmit = (event) => event.preventDefault();
form.onchange = ({ target: field }) => {
  const empty = field.name === "target.class" ? [] : null;
  savePreference(field.name, field.type === "checkbox" ? field.checked : field.value.trim() || empty);
};
for (const button of queryAll("[data-shot]")) button.onclick = () => savePreference("framing.shot", button.dataset.shot);
tabOpenHandlers.steer = tabOpenHandlers.settings = async () => showPreferences(await callApi("settings"));
