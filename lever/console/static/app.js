// The application shell: navigation, theme, and routing by URL hash.

import { callApi, openSession, session, accessStorage } from "./api.js";
import { setChildren, h, renderIfChanged } from "./dom.js";
import { renderIcon } from "./icons.js";
import { pollChanges, watchTopics } from "./change-feed.js";
import { renderButton, renderEmptyState, renderError, renderInlineCode, toastContainer } from "./ui.js";

// Each key names the module pages/NAME.js. A page with a title gets a navigation link, with the icon of that name.
const PAGES = new Map([
  ["tools", { title: "Tools" }],
  ["tool", { parent: "tools" }],
  ["agents", { title: "Agents" }],
  ["chat", { title: "Chat" }],
  ["approvals", { title: "Approvals" }],
  ["activity", { title: "Activity" }],
  ["routing", { title: "Routing" }],
]);
const THEMES = ["system", "light", "dark"];

const main = h("main", { tabindex: -1 });
const banner = h("div", { class: "banner" });
const pendingCountBadge = h("span", { class: "count", hidden: true });
const links = new Map();
let pageAbortController;

function createThemeButton() {
  const label = h("span");
  const control = renderButton(
    [renderIcon("theme"), label],
    () => setTheme(THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length]),
    { variant: "quiet" },
  );
  let theme;
  function setTheme(name) {
    theme = document.documentElement.dataset.theme = name;
    label.textContent = control.ariaLabel = control.title = `Theme: ${name}`;
    accessStorage("localStorage", "lever-theme", name);
  }
  setTheme(THEMES.find((name) => name === accessStorage("localStorage", "lever-theme")) ?? "system");
  return control;
}

const renderLogo = () => h("img", { src: "/static/icon.svg", alt: "", width: 28, height: 28 });

function renderSidebar(themeButton) {
  for (const [name, { title }] of PAGES) {
    if (title)
      links.set(
        name,
        h("a", { href: `#/${name}` }, renderIcon(name), h("span", title), name === "approvals" && pendingCountBadge),
      );
  }
  return h(
    "aside",
    { class: "sidebar" },
    h("div", { class: "brand" }, renderLogo(), h("div", h("strong", "lever"), h("span", session.name))),
    h("nav", { "aria-label": "Pages" }, [...links.values()]),
    h(
      "div",
      { class: "sidebar-footer" },
      h("span", { class: "role" }, session.isOwner ? "Owner" : "Viewer: read only"),
      themeButton,
    ),
  );
}

function createPageContext(args, signal, statusContainer) {
  function watchData(topics, load) {
    const statusElement = statusContainer.appendChild(
      h("div", h("div", { class: "loading", role: "status", "aria-label": "Loading" })),
    );
    const reload = watchTopics(
      topics,
      async () => {
        try {
          await load();
          setChildren(statusElement);
        } catch (error) {
          if (!signal.aborted)
            setChildren(
              statusElement,
              h("div", { class: "failed" }, renderError(error), renderButton("Try again", reload)),
            );
        }
      },
      signal,
    );
    return reload;
  }
  return { args, signal, watchData };
}

async function renderRoute(event) {
  pageAbortController?.abort();
  const { signal } = (pageAbortController = new AbortController());
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  const [firstSegment, ...args] = location.hash.replace(/^#\/?/, "").split("/");
  const name = firstSegment || "tools";
  const page = PAGES.get(name);
  const section = page?.parent ?? name;
  for (const [key, link] of links) link.ariaCurrent = key === section ? "page" : null;
  document.title = [PAGES.get(section)?.title, session.name, "lever"].filter(Boolean).join(" · ");
  const [statusContainer, root] = [h("div", { class: "states" }), h("div", { class: "page" })];
  main.replaceChildren(statusContainer, root);
  if (event) main.focus({ preventScroll: true });
  scrollTo(0, 0);
  if (!page)
    return setChildren(root, renderEmptyState("There is no such page", h("a", { href: "#/tools" }, "Go to Tools")));
  try {
    const { default: renderPage } = await import(`./pages/${name}.js`);
    if (!signal.aborted)
      await renderPage(root, createPageContext(args.map(decodeURIComponent), signal, statusContainer));
  } catch (error) {
    setChildren(
      statusContainer,
      renderError({ message: error.message, fix: error.fix ?? "Check that the broker is up, then reload this page." }),
    );
  }
}

async function updatePendingCount() {
  const response = await callApi("pending").catch(() => null); // the banner reports connection errors
  const pendingCount = response?.pending.length ?? 0;
  Object.assign(pendingCountBadge, {
    textContent: pendingCount,
    hidden: !pendingCount,
    title: `${pendingCount} waiting`,
  });
}

function showFatalError(error) {
  pageAbortController?.abort();
  const title = error.status === 401 ? "You need a new link" : "The console cannot start";
  const hint = h("p", renderInlineCode(error.fix ?? "Reload this page."));
  document.body.replaceChildren(
    h("main", { class: "error-page" }, renderLogo(), h("h1", title), h("p", { class: "muted" }, error.message), hint),
  );
}

function showConnectionError(error) {
  if (error?.status === 401) showFatalError(error);
  else renderIfChanged(banner, error?.message ?? "", () => error && renderError(error));
}

async function startApp() {
  const themeButton = createThemeButton();
  await openSession();
  const { versions } = await callApi("changes", { seen: {} });
  const skipButton = renderButton("Skip to the page", () => main.focus(), { variant: "skip" });
  document.body.replaceChildren(
    skipButton,
    renderSidebar(themeButton),
    h("div", { class: "content" }, banner, main),
    toastContainer,
  );
  addEventListener("hashchange", renderRoute);
  renderRoute();
  watchTopics(["approvals"], updatePendingCount);
  pollChanges(versions, showConnectionError);
}

startApp().catch(showFatalError);
