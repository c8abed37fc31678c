// The shop works without this. The server alone decides what has expired.

for (const timer of document.querySelectorAll("[data-seconds]")) {
  const end = Date.now() + timer.dataset.seconds * 1000;
  const tick = () => {
    const left = Math.ceil((end - Date.now()) / 1000);
    if (left > 0) {
      timer.textContent = `${Math.floor(left / 60)}:${String(left % 60).padStart(2, "0")}`;
      setTimeout(tick, 250);
    } else {
      timer.parentElement.className = "scarce";
      timer.parentElement.textContent = "No longer kept for you";
    }
  };
  tick();
}

// The button stays enabled. A second click is harmless, and that is worth seeing.
for (const button of document.querySelectorAll("[data-busy]")) {
  const label = button.textContent;
  button.form.addEventListener("submit", () => (button.textContent = button.dataset.busy));
  window.addEventListener("pageshow", () => (button.textContent = label));
}

// The server remembers how she last paid. This keeps a choice while she edits her cart.
for (const select of document.querySelectorAll("select[name=method]")) {
  select.value = sessionStorage.getItem("method") ?? select.value;
  select.addEventListener("change", () => sessionStorage.setItem("method", select.value));
}
