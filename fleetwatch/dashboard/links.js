// Follows the pages' own links as Back and Forward do, which Streamlit answers without loading itself again.
if (!window.fleetwatchLinks) {
  window.fleetwatchLinks = true;
  document.addEventListener("click", (event) => {
    const link = event.target.closest?.(".fw a[href]");
    const plain = event.button === 0 && !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
    if (link && plain && document.querySelector('.stApp[data-test-connection-state="CONNECTED"]')) {
      event.preventDefault();
      history.pushState({}, "", link.href);
      dispatchEvent(new PopStateEvent("popstate"));
      document.querySelector('[data-testid="stMain"]')?.scrollTo(0, 0);
    }
  });
}
