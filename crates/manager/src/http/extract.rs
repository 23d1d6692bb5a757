//! Reads the parts of a request, within the limits, and with errors in the form of every other.

use ring::digest;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;
use weir_engine::{Command, IdempotencyKey, Once};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};
use weir_client::KEY_HEADER;
use weir_protocol::limits::*;
use weir_protocol::text::shorten;
use weir_protocol::units::show_size;
use weir_protocol::{Code, Error};

use super::access::Caller;
use super::{Answer, Failure};
use crate::{Manager, blocking};

/// A larger body is parsed where it holds up no other request.
const PARSED_IN_PLACE_BYTES: usize = 64 << 10;
/// This much of a body counts against no allowance, so that large ones cannot keep ordinary ones out.
const FREE_BYTES: usize = 32 << 10;

pub fn malformed(cause: impl std::fmt::Display) -> Error {
    let message = format!(
        "the request is malformed: {}",
        shorten(&cause.to_string(), 500)
    );
    Error::new(Code::Malformed, message, "correct it and send it again")
}

/// A caller with no account is a machine that is joining.
pub async fn read_body(
    mut body: Body,
    limit: usize,
    manager: &Manager,
    caller: Option<&Caller>,
) -> Result<Bytes, Error> {
    let limit = if caller.is_some() { limit } else { FREE_BYTES };
    let too_large = || {
        let message = format!("the request is larger than {}", show_size(limit as u64));
        Error::new(Code::TooLarge, message, "split it into several")
    };
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let (began, mut bytes, mut paid) = (Instant::now(), Vec::new(), FREE_BYTES);
    loop {
        let deadline = began + SLOWEST_HEAD + Duration::from_micros(bytes.len() as u64);
        let frame = timeout_at(
            deadline,
            std::future::poll_fn(|context| Pin::new(&mut body).poll_frame(context)),
        )
        .await;
        let Some(frame) = frame.map_err(|_| malformed("its body came too slowly"))? else {
            return Ok(bytes.into());
        };
        bytes.extend_from_slice(&frame.map_err(malformed)?.into_data().unwrap_or_default());
        if bytes.len() > limit {
            return Err(too_large());
        } else if let Some(caller) = caller.filter(|_| bytes.len() > paid) {
            let more = (bytes.len() - paid).next_multiple_of(FREE_BYTES);
            let share = manager
                .allowances
                .body_bytes
                .take(caller.account.name.clone(), more);
            let busy = || {
                Error::new(
                    Code::Busy,
                    "too many large requests are being read",
                    "try again in a moment",
                )
            };
            caller
                .shares
                .lock()
                .expect("no holder panics")
                .push(share.ok_or_else(busy)?);
            paid += more;
        }
    }
}

/// Counts the commas outside strings.
fn count_items(json: &[u8]) -> usize {
    let (mut in_string, mut is_escaped) = (false, false);
    let is_comma = |&&byte: &&u8| {
        in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        byte == b',' && !in_string
    };
    json.iter().filter(is_comma).count()
}

/// An empty body stands for `{}`.
fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Error> {
    let body = if body.is_empty() {
        b"{}"
    } else {
        body.trim_ascii_start()
    };
    // serde would also take a struct's fields as a list.
    if !body.starts_with(b"{") {
        return Err(malformed("its body is not a JSON object"));
    }
    if body.len() > MAX_ITEMS_IN_A_BODY {
        crate::intake::check_count(
            count_items(body),
            "items in one request",
            MAX_ITEMS_IN_A_BODY,
        )?;
    }
    let mut reader = serde_json::Deserializer::from_slice(body);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|cause| {
        match cause.inner().is_data() {
            true => Error::invalid(
                shorten(&cause.to_string(), 500),
                "see /v1/openapi.json for the fields",
            ),
            false => malformed(cause.inner()),
        }
    })?;
    reader.end().map(|()| value).map_err(malformed)
}

/// A JSON body, and the idempotency key that came with it.
pub struct Input<T, const LIMIT: usize = MAX_SMALL_BODY_BYTES>(pub T, pub Option<IdempotencyKey>);

impl<T: DeserializeOwned + Send + 'static, const LIMIT: usize> FromRequest<Arc<Manager>>
    for Input<T, LIMIT>
{
    type Rejection = Failure;

    async fn from_request(request: Request, manager: &Arc<Manager>) -> Result<Self, Failure> {
        let (parts, body) = request.into_parts();
        let caller = parts.extensions.get::<Arc<Caller>>().map(Arc::as_ref);
        let (key, body) = (
            key_in(&parts)?,
            read_body(body, LIMIT, manager, caller).await?,
        );
        let is_small = body.len() <= PARSED_IN_PLACE_BYTES;
        let read = move || {
            let key = key.map(|text| IdempotencyKey {
                text,
                digest: digest_of(&parts, &body),
            });
            Ok(Self(parse(&body)?, key))
        };
        Ok(if is_small {
            read()
        } else {
            blocking(read).await
        }?)
    }
}

pub fn key_in(parts: &Parts) -> Result<Option<String>, Error> {
    let Some(key) = parts.headers.get(KEY_HEADER) else {
        return Ok(None);
    };
    let key = key
        .to_str()
        .ok()
        .filter(|key| (1..=MAX_NAME_BYTES).contains(&key.len()));
    let key = key.ok_or_else(|| {
        malformed(format!(
            "an idempotency key has 1 to {MAX_NAME_BYTES} ASCII characters"
        ))
    })?;
    let caller = parts.extensions.get::<Arc<Caller>>();
    Ok(caller.map(|caller| {
        format!(
            "{}\n{}\n{key}",
            caller.account.name,
            caller.task.map_or(0, |(job, _)| job)
        )
    }))
}

/// Tells a repeat of a request from another request with the same key.
fn digest_of(parts: &Parts, body: &[u8]) -> [u8; 32] {
    let mut context = digest::Context::new(&digest::SHA256);
    context.update(format!("{} {}\n", parts.method, parts.uri.path()).as_bytes());
    context.update(body);
    context
        .finish()
        .as_ref()
        .try_into()
        .expect("a SHA-256 has 32 bytes")
}

/// Executes a command, unless its key shows that it has been executed.
pub async fn write_once<C>(
    manager: &Manager,
    key: Option<IdempotencyKey>,
    command: C,
) -> Answer<C::Reply>
where
    C: Command<Reply: Serialize + DeserializeOwned + Send> + Send + 'static,
{
    let reply = manager.engine.execute(Once { key, command }).await?;
    Ok(axum::Json(reply))
}

/// One of axum's extractors.
pub struct Checked<E>(pub E);

impl<S: Sync, E: FromRequestParts<S, Rejection: std::fmt::Display>> FromRequestParts<S>
    for Checked<E>
{
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Failure> {
        Ok(Self(
            E::from_request_parts(parts, state)
                .await
                .map_err(malformed)?,
        ))
    }
}
