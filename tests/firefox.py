"""A page in Debian's Firefox, through Puppeteer. Playwright needs a later Firefox than that."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from support import npm_install, program

PUPPETEER = "puppeteer-core@26.3.0"


class Remote:
    """Stands for the page, or for a part of it. Calls have Puppeteer's names and arguments."""

    def __init__(self, driver, path=()):
        self._driver, self._path = driver, path

    def __getattr__(self, name):
        return Remote(self._driver, (*self._path, name))

    def __call__(self, *values):
        print(json.dumps([self._path, *values]), file=self._driver.stdin, flush=True)
        return json.loads(self._driver.stdout.readline())


@contextmanager
def firefox_page(folder):
    browser = program("firefox-esr")
    npm_install(folder, PUPPETEER)
    script = shutil.copy(Path(__file__).with_suffix(".js"), folder / "firefox.mjs")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([program("node"), script, browser], **pipes) as driver:
        yield Remote(driver)
