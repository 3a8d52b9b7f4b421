// Changes only what differs, and nothing that is selected, so that the reader keeps their place.
function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  const selected = !getSelection().isCollapsed && getSelection().containsNode(old, true);
  if (old.nodeType === Node.ELEMENT_NODE && old.nodeName === fresh.nodeName && old.nodeName !== "svg" && old.id === fresh.id) {
    old.className = fresh.className;
    updateChildren(old, fresh);
  } else if (!selected || old.parentNode.id === "state") {
    old.replaceWith(fresh);
  }
}

function updateChildren(old, fresh) {
  const wanted = [...fresh.childNodes];
  const ids = new Set(wanted.map((node) => node.id));
  for (const node of [...old.children]) if (node.id && !ids.has(node.id)) node.remove();
  wanted.forEach((node, at) => {
    const present = old.childNodes[at];
    if (present && (present.id || "") === (node.id || "")) update(present, node);
    else old.insertBefore(node, present || null);
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

async function refresh() {
  try {
    const reply = await fetch(location.pathname, { cache: "no-store", signal: AbortSignal.timeout(20000) });
    if (!reply.ok) throw new Error(reply.status);
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    document.title = page.title;
    update(document.querySelector("main"), page.querySelector("main"));
  } catch {
    const state = document.getElementById("state");
    document.title = state.textContent = "The monitor is not answering";
    state.className = "banner bad";
    document.getElementById("detail").textContent = "The rest of this page is as it last was.";
    document.querySelector("main").className = "stale";
    for (const tile of document.querySelectorAll("#roles > div")) {
      tile.querySelector("b").textContent = "–";
      Object.assign(tile.querySelector("span"), { textContent: "unknown", className: "warn" });
    }
  }
  setTimeout(refresh, 3000);
}

setTimeout(refresh, 3000);
