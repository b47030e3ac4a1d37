"""A page that holds still while it is read has no reason to while it is empty."""

from collections.abc import Callable
from contextlib import suppress

import streamlit as st

from fleetwatch.model.errors import Failure


@st.fragment(run_every=5)
def redraw_once(has_come: Callable[[], object]) -> None:
    with suppress(Failure):  # the page's first line says that the data cannot be read
        if has_come():
            st.rerun()
