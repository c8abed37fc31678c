// A second click would replace the answer to the first with "Nothing was released".
"use strict";
{
    const form = document.getElementById("distlock");
    const button = form.querySelector("button");
    form.addEventListener("submit", () => { button.disabled = true; });
    window.addEventListener("pageshow", () => { button.disabled = false; });
}
