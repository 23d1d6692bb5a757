//! What every page has, and the small parts that several share.

use axum::response::Html;
use maud::{DOCTYPE, Markup, html};
use serde::Serialize;
use weir_protocol::text::printable;
use weir_protocol::units::{CPU, GPU, MEM};
use weir_protocol::{Code, Error};

use crate::http::Failure;

pub type Page = Result<Html<String>, Failure>;

/// Whose page it is.
#[derive(Clone)]
pub struct Frame {
    pub scope: String,
    pub user: String,
    pub is_admin: bool,
    /// Then it only shows, and kubectl acts.
    pub has_pods: bool,
}

impl Frame {
    /// The script keeps whatever has `data-live` and an id up to date.
    pub fn page(&self, section: &str, title: &str, main: Markup) -> Page {
        Ok(document(Some(self), section, title, main))
    }
}

fn document(frame: Option<&Frame>, section: &str, title: &str, main: Markup) -> Html<String> {
    let sections = [
        ("Sharing", "."),
        ("Jobs", "jobs"),
        ("Nodes", "nodes"),
        ("Usage", "usage"),
        ("What if", "what-if"),
    ];
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (printable(title)) " · Weir" }
                @if let Some(frame) = frame { base href=(frame.scope); }
                link rel="stylesheet" href="/assets/app.css";
                link rel="icon" href="/assets/icon.svg";
                script type="module" src="/assets/app.js" {}
            }
            body {
                header.top {
                    span.brand { img src="/assets/icon.svg" alt="" width="26" height="26"; "Weir" }
                    @if let Some(frame) = frame {
                        nav aria-label="Pages" {
                            @for (name, path) in &sections[..if frame.is_admin { 5 } else { 4 }] {
                                a href=(path) aria-current=[(*name == section).then_some("page")] { (name) }
                            }
                        }
                        span.who { (printable(&frame.user)) button.quiet data-post="logout" data-then="/" { "Log out" } }
                    }
                }
                p #notice role="alert" hidden {}
                main { (main) }
            }
        }
    };
    Html(page.into_string())
}

pub fn failure(error: &Error, frame: Option<&Frame>) -> Html<String> {
    let title = if error.code == Code::Unauthorized {
        "Log in"
    } else {
        "Something is wrong"
    };
    document(
        frame,
        "",
        title,
        html! { .empty { h1 { (sentence(&error.message)) } p { (sentence(&error.hint)) } } },
    )
}

/// One of Weir's own messages, which mark commands with backticks.
pub fn sentence(text: &str) -> Markup {
    let mut text = printable(text).into_owned();
    text.get_mut(..1).map(str::make_ascii_uppercase);
    html! { @for (at, part) in text.split('`').enumerate() { @if at % 2 == 1 { code { (part) } } @else { (part) } } }
}

pub fn problem(error: &Error) -> Markup {
    html! { p.problem role="alert" { (sentence(&error.message)) ". " (sentence(&error.hint)) "." } }
}

pub fn empty(title: &str, advice: &str) -> Markup {
    html! { .empty { h2 { (title) } p { (sentence(advice)) } } }
}

pub fn state(name: &str) -> Markup {
    html! { span class={ "state " (name.replace(' ', "-")) } { (name) } }
}

/// `query` is a list of pairs, or a struct. Empty values are left out.
pub fn href(path: &str, query: impl Serialize) -> String {
    let query = serde_urlencoded::to_string(query).expect("queries are flat");
    let query = query
        .split('&')
        .filter(|pair| !pair.ends_with('='))
        .collect::<Vec<_>>()
        .join("&");
    if query.is_empty() {
        path.into()
    } else {
        format!("{path}?{query}")
    }
}

/// A form sends its blank fields too.
pub fn given(field: &str) -> Option<String> {
    Some(field.trim())
        .filter(|text| !text.is_empty())
        .map(String::from)
}

pub fn field(label: &str, name: &str, value: &str, example: &str) -> Markup {
    html! { label { (label) input type="text" name=(name) value=(value) placeholder=(example) autocapitalize="off" spellcheck="false"; } }
}

/// Each choice is a value and its label.
pub fn menu<'a>(
    label: &str,
    name: &str,
    chosen: &str,
    choices: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Markup {
    html! {
        label { (label) select name=(name) { @for (value, text) in choices { option value=(value) selected[value == chosen] { (text) } } } }
    }
}

/// Each is a link, its label, and whether it is the present one.
pub fn tabs<'a>(label: &str, choices: impl IntoIterator<Item = (String, &'a str, bool)>) -> Markup {
    html! {
        nav.tabs aria-label=(label) {
            @for (href, text, is_chosen) in choices { a href=(href) aria-current=[is_chosen.then_some("true")] { (text) } }
        }
    }
}

/// Links to the first page and the next, where there are such.
pub fn pager(first: Option<String>, next: Option<String>) -> Markup {
    html! {
        nav.pager aria-label="More" {
            @if let Some(first) = first { a.button href=(first) { "First page" } }
            @if let Some(next) = next { a.button href=(next) rel="next" { "Next page" } }
        }
    }
}

/// A wide table scrolls by itself, also from the keyboard.
pub fn table(label: &str, class: &str, headings: &[&str], rows: Markup) -> Markup {
    html! {
        .scroll role="region" aria-label=(label) tabindex="0" {
            table class=(class) { thead { tr { @for heading in headings { th scope="col" { (heading) } } } } tbody { (rows) } }
        }
    }
}

pub fn resource(name: &str) -> &str {
    match name {
        CPU => "CPUs",
        MEM => "Memory",
        GPU => "GPUs",
        other => other,
    }
}

pub fn percent(part: f64, whole: f64) -> String {
    format!(
        "{:.2}%",
        if whole > 0.0 {
            (part / whole * 100.0).min(100.0)
        } else {
            0.0
        }
    )
}
