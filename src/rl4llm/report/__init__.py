"""Any result as terminal text, HTML, Markdown, LaTeX, data and figures. Nothing here knows a feature."""
