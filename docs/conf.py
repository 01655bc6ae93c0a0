"""Sphinx configuration for `make docs`: the Markdown manual, and the API reference from the docstrings."""

project = "pyhccl_aiv"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
default_role = "literal"
myst_heading_anchors = 4
autosummary_generate = False
autodoc_default_options = {"members": True, "imported-members": True}
autodoc_member_order = "bysource"
napoleon_use_ivar = True
python_use_unqualified_type_names = True
