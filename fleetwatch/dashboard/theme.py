"""Colours and Streamlit's own options."""

STREAMLIT_OPTIONS: dict[str, object] = {"client.toolbarMode": "minimal"}
