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
MARKUP = '</script><b>x</b> &amp; <a href="#y">{{data}}</a>'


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
    folders = {"<script>": "single", "=1+1": "ddp", "named": "seed"}
    for name, source in folders.items():
        shutil.copytree(made[source].folder, tmp_path / name)
    (tmp_path / "named/config.yaml").write_text(yaml.safe_dump(made["seed"].config | {"logger": {"name": MARKUP}}))
    command("compare", *folders, "--html", "page.html")
    browser.get((tmp_path / "page.html").as_uri())

    def texts(selector):
        return [found.get_property("textContent") for found in browser.find_elements(By.CSS_SELECTOR, selector)]

    def drawn(chart, axis):
        return browser.execute_script(f"return document.getElementById('{chart}').data.map(trace => trace.{axis})")

    names = ["<script>", "=1+1", MARKUP]
    assert texts("h1") == ["Different experiments"]
    assert "seed" in texts("#tables th")
    assert texts("#runs td:first-child") == texts("#curves .legendtext") == texts("#run option") == names

    records = made["ddp"].records
    assert drawn("curves", "y")[1] == [record["train/loss"] for record in records]
    assert drawn("replicas", "y")[1] == [record["replica/1/loss"] for record in records]
    for axis in ("samples", "seconds"):
        Select(browser.find_element(By.ID, "axis")).select_by_value(axis)
        assert drawn("curves", "x")[1] == [record[axis] for record in records]

    replicas = browser.find_element(By.XPATH, "//button[text()='replicas']")
    replicas.click()
    assert texts("#runs td:first-child")[-1] == "=1+1"
    replicas.click()
    assert texts("#runs td:first-child")[0] == "=1+1"

    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []
