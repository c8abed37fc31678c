// Keeps the dashboard current, by swapping in the part that the server renders.
"use strict";
{
    const INTERVAL = 2000;
    const live = document.getElementById("distlock-live");
    const button = document.getElementById("distlock-pause");
    const stale = document.getElementById("distlock-stale");
    let paused = false;

    button.hidden = false;
    button.addEventListener("click", () => {
        paused = !paused;
        button.setAttribute("aria-pressed", paused);
        button.textContent = paused ? button.dataset.resume : button.dataset.pause;
    });

    // Text that is being copied must not vanish.
    const selecting = () => !getSelection().isCollapsed && live.contains(getSelection().anchorNode);

    async function refresh() {
        const response = await fetch(location.href, {
            headers: {"X-Distlock-Refresh": "1"},
            redirect: "error", // To the login page, once the session has ended.
            signal: AbortSignal.timeout(15000),
        });
        if (!response.ok) {
            throw new Error(response.statusText);
        }
        const html = await response.text();
        if (paused || selecting()) {
            return;
        }
        const open = new Set([...live.querySelectorAll("details[open]")].map((queue) => queue.dataset.lock));
        live.innerHTML = html;
        for (const queue of live.querySelectorAll("details")) {
            queue.open = open.has(queue.dataset.lock);
        }
    }

    async function tick() {
        if (!paused && !document.hidden) {
            stale.hidden = await refresh().then(() => true, () => false);
        }
        setTimeout(tick, INTERVAL);
    }

    setTimeout(tick, INTERVAL);
}
