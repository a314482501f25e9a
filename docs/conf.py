"""Sphinx's settings. `scripts/docs` builds the site."""

from importlib.metadata import version as installed_version

project = "distkern"
release = installed_version("distkern")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
# The checkout is the source, so that the README is the first page and every link holds.
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*", "fixtures/README.md"]
myst_heading_anchors = 3
default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_ivar = True
