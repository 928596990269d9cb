// Saved identities. A name is the user's text, so it is only ever inserted as a text node.
const IDENTITY_POLL_MS = 3000;
let identityNames = [];

function createIdentityRow(name) {
  const followIdentity = () => selectTarget("follow-identity", { name }, `Following only ${name}.`);
  const deleteIdentity = async () => {
    if (confirm(`Delete ${name} for good?`)) showIdentities(await callApi("delete-identity", "POST", { name }));
  };
  return createElement("li", {}, createElement("span", {}, name), createElement("button", { onclick: followIdentity }, "Follow"), createElement("button", { onclick: deleteIdentity }, "Delete"));
}

function showIdentities(result) {
  if (!result?.identities || result.identities.join("/") === identityNames.join("/")) return;
  identityNames = result.identities;
  getElement("identity-list").replaceChildren(...identityNames.map(createIdentityRow));
}

async function refreshIdentities() {
  if (activeTab !== "identities" || document.hidden) return;
  showIdentities(await sendRequest("identities").then((response) => response.json()).catch(() => null)); // the headline reports a lost connection
}

getElement("new-identity").onsubmit = async (event) => {
  event.preventDefault();
  const name = event.target.elements.title.value.trim();
  if (identityNames.includes(name) && !confirm(`Replace ${name} with the current subject?`)) return;
  const result = await callApi("save-identity", "POST", { name });
  if (!result) return;
  showIdentities(result);
  event.target.reset();
  notify(`Saved ${name}.`);
};
tabOpenHandlers.identities = refreshIdentities;
setInterval(refreshIdentities, IDENTITY_POLL_MS);
