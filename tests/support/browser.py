import shutil
from contextlib import contextmanager

from tests.support.servers import program

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
WIDTHS = {"phone": 360, "tablet": 820, "desktop": 1280}
THEMES = "light", "dark"
WCAG = ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa"]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    # The whole browser draws its own toolbars too, at three times the cost.
    path = shutil.which("chromium-headless-shell") or program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        yield browser
        browser.close()


def log_in(browser, url, **context):
    page = browser.new_context(**context).new_page()
    page.goto(url)
    page.fill("[name=username]", "admin")
    page.fill("[name=password]", "admin")
    page.press("[name=password]", "Enter")
    page.wait_for_url(url)
    return page


def each_screen(page):
    """Show the page at each width in each theme, and yield the name of that."""
    for device, width in WIDTHS.items():
        page.set_viewport_size({"width": width, "height": 800})
        for theme in THEMES:
            page.emulate_media(color_scheme=theme)
            # Some colours change gradually, and would be measured half way.
            page.evaluate("document.getAnimations().forEach((each) => each.finish())")
            yield f"{device}, {theme}"


def accessibility_faults(page, within="html"):
    """Return what axe-core finds against WCAG 2.2 AA. The page's clock must run."""
    from axe_playwright_python.base import AXE_SCRIPT

    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE_SCRIPT)
    # To preload, it would ask for each imported style sheet at the wrong address.
    options = {"runOnly": WCAG, "resultTypes": ["violations"], "preload": False}
    violations = page.evaluate(
        "async (args) => (await axe.run(...args)).violations", [within, options]
    )
    return [
        f"{rule['id']}: {node['html'][:200]}: {node['failureSummary']}"
        for rule in violations
        for node in rule["nodes"]
    ]


def overflowing(page, within="html"):
    """Return the elements that can be seen, and stick out of the window's sides."""
    return page.locator(within).evaluate("""(root) => [...root.querySelectorAll("*")]
        .filter((element) => element.checkVisibility({visibilityProperty: true}))
        .filter((element) => element.getBoundingClientRect().right > innerWidth + 1)
        .map((element) => element.outerHTML.slice(0, 100))""")


def check_every_screen(page, within="html"):
    """Require that the page fits, and is accessible, at each width in each theme."""
    for screen in each_screen(page):
        faults = overflowing(page, within) + accessibility_faults(page, within)
        assert not faults, f"{screen}: " + "\n".join(faults)
