// This page is served in response to a wrong token, which must not stay in the address bar.

if (new URLSearchParams(location.search).has("token")) {
  document.querySelector(".problem").hidden = false;
  history.replaceState(null, "", location.pathname);
}
