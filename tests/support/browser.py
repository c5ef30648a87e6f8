"""Rendering HTML in a headless browser, and parsing it."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest


class ParsedHtml(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.attributes = [], [], []
        self.feed(source)

    def handle_starttag(self, name, attributes):
        self.tags.append(name)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)


def render_page(url, profile_directory):
    """Return the page's DOM after its scripts have run. Only the loopback address resolves."""
    browser = (
        shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium")
    )
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --disable-quic --virtual-time-budget=10000 --dump-dom"
    flags += " --no-sandbox" if os.geteuid() == 0 else ""
    resolver_rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    command = [browser, *flags.split(), resolver_rules, f"--user-data-dir={profile_directory}", url]
    return subprocess.run(command, check=True, capture_output=True, timeout=120).stdout.decode()
