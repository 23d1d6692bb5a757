//! Reads the parts of a request, within the limits, and with errors in the form of every other.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tokio::sync::OwnedSemaphorePermit;
use weir_api::limits::{MAX_NAME_BYTES, MAX_SMALL_BODY_BYTES, MAX_STREAMS};
use weir_api::text::shorten;
use weir_api::units::show_size;
use weir_api::{Code, Error, KEY_HEADER};

use super::access::Caller;
use super::{Answer, Failure};
use crate::cluster::Cluster;
use crate::replies::Key;
use crate::store::Store;
use crate::{Manager, blocking};

/// A larger body is parsed where it holds up no other request.
const PARSED_IN_PLACE_BYTES: usize = 64 << 10;

fn malformed(cause: impl std::fmt::Display) -> Error {
    let message = format!("the request is malformed: {}", shorten(&cause.to_string(), 500));
    Error::new(Code::Malformed, message, "correct it and send it again")
}

pub async fn read_body(body: Body, limit: usize) -> Result<Bytes, Error> {
    let too_large = || {
        let message = format!("the request was cut short, or is larger than {}", show_size(limit as u64));
        Error::new(Code::TooLarge, message, "split it into several")
    };
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    axum::body::to_bytes(body, limit).await.map_err(|_| too_large())
}

/// An empty body stands for `{}`.
fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Error> {
    let body = if body.is_empty() { b"{}" } else { body.trim_ascii_start() };
    // serde would also take a struct's fields as a list.
    if !body.starts_with(b"{") {
        return Err(malformed("its body is not a JSON object"));
    }
    let mut reader = serde_json::Deserializer::from_slice(body);
    let value =
        serde_path_to_error::deserialize(&mut reader).map_err(|cause| match cause.inner().is_data() {
            true => Error::invalid(shorten(&cause.to_string(), 500), "see /v1/openapi.json for the fields"),
            false => malformed(cause.inner()),
        })?;
    reader.end().map(|()| value).map_err(malformed)
}

/// A JSON body, and the idempotency key that came with it.
pub struct Input<T, const LIMIT: usize = MAX_SMALL_BODY_BYTES>(pub T, pub Option<Key>);

impl<S: Sync, T: DeserializeOwned + Send + 'static, const LIMIT: usize> FromRequest<S> for Input<T, LIMIT> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        let (parts, body) = request.into_parts();
        let (key, body) = (key_in(&parts)?, read_body(body, LIMIT).await?);
        let is_small = body.len() <= PARSED_IN_PLACE_BYTES;
        let read = move || {
            let digest = || {
                Sha256::new_with_prefix(format!("{} {}\n", parts.method, parts.uri.path()))
                    .chain_update(&body)
            };
            Ok(Self(parse(&body)?, key.map(|text| Key { text, digest: digest().finalize().into() })))
        };
        Ok(if is_small { read() } else { blocking(read).await }?)
    }
}

pub fn key_in(parts: &Parts) -> Result<Option<String>, Error> {
    let Some(key) = parts.headers.get(KEY_HEADER) else { return Ok(None) };
    let key = key.to_str().ok().filter(|key| (1..=MAX_NAME_BYTES).contains(&key.len()));
    let key = key
        .ok_or_else(|| malformed(format!("an idempotency key has 1 to {MAX_NAME_BYTES} ASCII characters")))?;
    Ok(Some(match parts.extensions.get().expect("every caller is identified") {
        Caller::Owner => format!("owner {key}"),
        Caller::Task(job, _) => format!("{job} {key}"),
    }))
}

/// Makes a change in the engine, unless its key shows that it has been made.
pub async fn write_once<T: Serialize + DeserializeOwned + Send + 'static>(
    manager: &Manager,
    key: Option<Key>,
    write: impl FnOnce(&mut Cluster, &Store) -> Result<T, Error> + Send + 'static,
) -> Answer<T> {
    Ok(axum::Json(manager.engine.call(|cluster, store| cluster.once(key, store, write)).await?))
}

/// One of axum's extractors.
pub struct Checked<E>(pub E);

impl<S: Sync, E: FromRequestParts<S, Rejection: std::fmt::Display>> FromRequestParts<S> for Checked<E> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Failure> {
        Ok(Self(E::from_request_parts(parts, state).await.map_err(malformed)?))
    }
}

/// Leave for a request to stay open.
pub struct Stream(#[expect(dead_code, reason = "it is held, not read")] OwnedSemaphorePermit);

impl FromRequestParts<Arc<Manager>> for Stream {
    type Rejection = Failure;

    async fn from_request_parts(_: &mut Parts, manager: &Arc<Manager>) -> Result<Self, Failure> {
        let message = || format!("{MAX_STREAMS} requests are already waiting for jobs, output or events");
        let permit = manager.streams.clone().try_acquire_owned();
        Ok(Self(permit.map_err(|_| Error::new(Code::Busy, message(), "wait for many jobs in one request"))?))
    }
}
