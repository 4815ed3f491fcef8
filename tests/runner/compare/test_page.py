import json
import os
import shutil

import pytest
import yaml
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

pytestmark = pytest.mark.slow

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1400,1000"
)
MARKUP = '</script><b>x</b> &amp; <a href="#y">{{data}} $x$</a>'


@pytest.fixture
def browser(tmp_path):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    for flag in [*FLAGS.split(), *as_root, f"--user-data-dir={tmp_path / 'profile'}"]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def test_page(browser, command, made, tmp_path):
    folders = {"<script>": "single", "=1+1": "ddp", "named": "fast"}
    for name, source in folders.items():
        shutil.copytree(made[source].folder, tmp_path / name)
    named = made["fast"]
    (tmp_path / "named/config.yaml").write_text(yaml.safe_dump(named.config | {"logger": {"name": MARKUP}}))
    overrides = [*named.summary["overrides"], f"trainer.accelerator={MARKUP}"]
    (tmp_path / "named/summary.json").write_text(json.dumps(named.summary | {"overrides": overrides}))
    command("compare", *folders, "--html", "page.html")
    browser.get((tmp_path / "page.html").as_uri())

    def found(selector):
        return browser.find_elements(By.CSS_SELECTOR, selector)

    def texts(selector):
        return [one.get_property("textContent") for one in found(selector)]

    assert f"{made['single'].metrics['val/accuracy']:#.4g}" in texts("h1")[0]
    assert "strategy" in texts("#results th") and MARKUP in texts("#results td")
    assert "speed-up" in texts("#speed th")
    assert "parity=fast" in texts("#verdict")[0]
    tops = [found(selector)[0].rect["y"] for selector in ("h1", "#results", "#curves svg", "#verdict", "#runs")]
    assert tops == sorted(tops) and tops[2] < 500 and not found("details[open]")

    Select(browser.find_element(By.ID, "view")).select_by_visible_text("train/loss by step")
    shown = texts("figure:not([hidden]) text")
    assert "train/loss" in shown and "val/accuracy" not in shown and any(MARKUP in text for text in shown)
    assert "replica 1" in texts("#replicas text")

    found("#runs summary")[0].click()
    assert texts("#runs td:first-child") == ["<script>", "=1+1", MARKUP]
    replicas = browser.find_element(By.XPATH, "//*[@id='runs']//button[text()='replicas']")
    replicas.click()
    assert texts("#runs td:first-child")[-1] == "=1+1"
    replicas.click()
    assert texts("#runs td:first-child")[0] == "=1+1"

    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []
