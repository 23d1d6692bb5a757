//! What surrounds every page: its head, and the bar that leads to the other pages.

use maud::{DOCTYPE, Markup, html};
use weir_protocol::text::printable;
use weir_protocol::{Code, Error};

use crate::assets::{ICON, SCRIPT, STYLES};
use crate::widgets::sentence;

/// The user whom a page is for.
#[derive(Clone)]
pub struct Viewer {
    /// The path of the user's session, to which the page's links are relative.
    pub scope: String,
    pub user: String,
    pub is_admin: bool,
    /// In Kubernetes mode the pages have no buttons that change the cluster, as kubectl does that.
    pub has_pods: bool,
}

impl Viewer {
    /// Makes a whole document. `section` is the name of the link to mark in the bar.
    pub(crate) fn page(&self, section: &str, title: &str, main: Markup) -> String {
        document(Some(self), section, title, main)
    }
}

/// There is no viewer if the user has not logged in.
pub fn error_page(error: &Error, viewer: Option<&Viewer>) -> String {
    let title = match error.code {
        Code::Unauthorized => "Log in",
        _ => "Something is wrong",
    };
    let main = html! {
        .empty {
            h1 { (sentence(&error.message)) }
            p { (sentence(&error.hint)) }
        }
    };
    document(viewer, "", title, main)
}

fn document(viewer: Option<&Viewer>, section: &str, title: &str, main: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (printable(title)) " · Weir" }
                @if let Some(viewer) = viewer { base href=(viewer.scope); }
                link rel="stylesheet" href=(STYLES.path);
                link rel="icon" href=(ICON.path);
                script type="module" src=(SCRIPT.path) {}
            }
            body {
                header.top {
                    span.brand { img src=(ICON.path) alt="" width="26" height="26"; "Weir" }
                    @if let Some(viewer) = viewer { (navigation(viewer, section)) }
                }
                p #notice role="alert" hidden {}
                main { (main) }
            }
        }
    };
    page.into_string()
}

fn navigation(viewer: &Viewer, current: &str) -> Markup {
    let mut sections = vec![
        ("Sharing", "."),
        ("Jobs", "jobs"),
        ("Nodes", "nodes"),
        ("Usage", "usage"),
    ];
    if viewer.is_admin {
        sections.push(("What if", "what-if"));
    }
    html! {
        nav aria-label="Pages" {
            @for (name, path) in sections {
                a href=(path) aria-current=[(name == current).then_some("page")] { (name) }
            }
        }
        span.who {
            (printable(&viewer.user))
            button.quiet data-post="logout" data-then="/" { "Log out" }
        }
    }
}
