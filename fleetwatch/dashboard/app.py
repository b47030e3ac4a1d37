"""Navigation between the pages."""

import streamlit as st

from fleetwatch.operations.service import Service


def render(service: Service) -> None:
    st.text("OPEN" if service.gate.ask({}).open else "PAUSED")
