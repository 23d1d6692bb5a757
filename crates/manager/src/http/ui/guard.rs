//! Keeps other sites away from the dashboard.

use axum::extract::Request;
use axum::http::Method;
use axum::http::header::{self, HeaderName, HeaderValue};
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Response};
use weir_dashboard::{Viewer, error_page};
use weir_protocol::{Code, Error};

use crate::http::error::ApiError;

/// A page may load only the dashboard's own files, and no other page may frame it. Styles in
/// attributes are allowed, as they give bars and vessels their sizes.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    style-src-attr 'unsafe-inline'; img-src 'self'; connect-src 'self'; form-action 'self'; \
    base-uri 'self'; frame-ancestors 'none'";

/// Every response of the dashboard has these.
const SECURITY_HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

/// Refuses requests from other sites. It also turns any error into a page, if a page was wanted.
pub async fn guard(request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    let accept = parts.headers.get(header::ACCEPT);
    let wants_page = accept.is_some_and(|accept| accept.as_bytes().starts_with(b"text/html"));
    let mut response = match check_site(&parts) {
        Ok(()) => next.run(Request::from_parts(parts, body)).await,
        Err(refusal) => ApiError(refusal).into_response(),
    };
    if wants_page && let Some(error) = response.extensions().get::<Error>() {
        let page = error_page(error, response.extensions().get());
        response = (response.status(), Html(page)).into_response();
    }

    let is_stranger = response.extensions().get::<Viewer>().is_none();
    let headers = response.headers_mut();
    for (name, value) in SECURITY_HEADERS {
        headers.insert(name, HeaderValue::from_static(value));
    }
    // A stranger may not keep a connection open.
    if is_stranger {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// A link from another site may be followed, as no page changes anything. Nothing else from there
/// is answered.
fn check_site(parts: &Parts) -> Result<(), Error> {
    let header = |name| {
        let value = parts.headers.get(name)?;
        Some(value.to_str().unwrap_or_default())
    };
    let is_own_origin = match header("origin") {
        Some(origin) => origin
            .split_once("://")
            .is_some_and(|(_, host)| Some(host) == header("host")),
        None => parts.method == Method::GET,
    };
    let is_own_site = matches!(
        header("sec-fetch-site"),
        None | Some("same-origin" | "none")
    );
    let is_link =
        header("sec-fetch-dest") == Some("document") && !parts.uri.path().ends_with("/output");
    if is_own_origin && (is_own_site || is_link) {
        return Ok(());
    }
    let message = "the request came from another site";
    Err(Error::new(
        Code::Forbidden,
        message,
        "use the dashboard itself",
    ))
}
