// Keeps the dashboard current. The server renders the live part again, and only what
// differs is changed, so that focus, open queues and a click in progress all survive.
"use strict";
{
    const INTERVAL = 2000;
    const TIMEOUT = 15000;
    const live = document.getElementById("distlock-live");
    const button = document.getElementById("distlock-pause");
    const notices = document.querySelectorAll("#distlock-notice [data-state]");
    let paused = false;
    let pressing = false;
    // Why the last refresh failed, as the data-state of a notice.
    let failure = null;

    // Text that is being copied must not vanish.
    const selecting = () => !getSelection().isCollapsed && getSelection().containsNode(live, true);

    function showState() {
        const state = failure ?? (paused ? "paused" : selecting() ? "selecting" : null);
        for (const notice of notices) {
            notice.hidden = notice.dataset.state !== state;
        }
    }

    // Nodes of one kind stand for each other, in order.
    const kindOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
    const isElement = (node) => node.nodeType === Node.ELEMENT_NODE;

    function update(node, wanted) {
        if (!isElement(node)) {
            if (node.nodeValue !== wanted.nodeValue) {
                node.nodeValue = wanted.nodeValue;
            }
            return;
        }
        for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
            const value = wanted.getAttribute(name);
            if (name === "open" || value === node.getAttribute(name)) {
                continue; // Whether a queue is open is the operator's choice.
            }
            if (value === null) {
                node.removeAttribute(name);
            } else {
                node.setAttribute(name, value);
            }
        }
        updateChildren(node, wanted);
    }

    function updateChildren(parent, wantedParent) {
        const spare = new Map();
        for (const node of parent.childNodes) {
            spare.set(kindOf(node), [...(spare.get(kindOf(node)) ?? []), node]);
        }
        const children = [...wantedParent.childNodes].map((wanted) => {
            const node = spare.get(kindOf(wanted))?.shift();
            if (node) {
                update(node, wanted);
            }
            return node ?? wanted;
        });
        for (const node of [...spare.values()].flat()) {
            node.remove();
        }
        // A node that is moved loses the focus, and the browser's hold on the scroll
        // position. So elements are put in order first, and text is fitted between them.
        let next = null;
        for (const node of children.filter(isElement).reverse()) {
            const inPlace = node.parentNode === parent && node.nextElementSibling === next;
            if (!inPlace && !node.contains(document.activeElement)) {
                parent.insertBefore(node, next);
            }
            next = node;
        }
        next = null;
        for (const node of children.reverse()) {
            const inPlace = node.parentNode === parent && node.nextSibling === next;
            if (!inPlace && !isElement(node)) {
                parent.insertBefore(node, next);
            }
            next = node;
        }
    }

    // Returns why it failed, if it did.
    async function refresh() {
        const response = await fetch(location.href, {
            headers: {"X-Distlock-Refresh": "1"},
            redirect: "manual",
            signal: AbortSignal.timeout(TIMEOUT),
        });
        if (response.type === "opaqueredirect" || response.status === 401) {
            return "signed-out"; // The admin redirects only to its login page.
        }
        if (!response.ok) {
            return response.status === 403 ? "forbidden" : "failed";
        }
        const template = document.createElement("template");
        template.innerHTML = await response.text();
        // Between a press and its release, a row must not move from under the pointer.
        if (!paused && !pressing && !selecting()) {
            updateChildren(live, template.content);
        }
        return null;
    }

    async function tick() {
        if (!paused && !document.hidden) {
            failure = await refresh().catch(() => "failed");
            showState();
        }
        setTimeout(tick, INTERVAL);
    }

    button.hidden = false;
    button.addEventListener("click", () => {
        paused = !paused;
        button.textContent = paused ? button.dataset.resume : button.dataset.pause;
        showState();
    });
    document.addEventListener("selectionchange", showState);
    live.addEventListener("pointerdown", (event) => { pressing = event.button === 0; });
    for (const type of ["pointerup", "pointercancel", "contextmenu", "blur"]) {
        window.addEventListener(type, () => { pressing = false; });
    }
    setTimeout(tick, INTERVAL);
}
