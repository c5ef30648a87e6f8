"""The `inspect` report, as data, text and HTML. A bundle is inspected without torch."""
