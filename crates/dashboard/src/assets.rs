//! The files that every page links to. They are built into the binary.

pub struct Asset {
    /// Where the pages expect to find it.
    pub path: &'static str,
    pub content_type: &'static str,
    pub text: &'static str,
}

pub const ALL: [Asset; 3] = [STYLES, SCRIPT, ICON];

pub(crate) const STYLES: Asset = Asset {
    path: "/assets/app.css",
    content_type: "text/css; charset=utf-8",
    text: include_str!("../assets/app.css"),
};

/// The script keeps each element that has `data-live` and an id up to date.
pub(crate) const SCRIPT: Asset = Asset {
    path: "/assets/app.js",
    content_type: "text/javascript; charset=utf-8",
    text: include_str!("../assets/app.js"),
};

pub(crate) const ICON: Asset = Asset {
    path: "/assets/icon.svg",
    content_type: "image/svg+xml",
    text: include_str!("../assets/icon.svg"),
};
