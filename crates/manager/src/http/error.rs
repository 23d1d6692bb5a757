//! How an error becomes a response.

use axum::http::StatusCode;
use axum::http::header::{CONNECTION, HeaderValue, WWW_AUTHENTICATE};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use weir_protocol::text::shorten;
use weir_protocol::{Code, Error};

pub type JsonResult<T> = Result<Json<T>, ApiError>;

pub struct ApiError(pub Error);

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for ApiError {
    /// The error also goes in the response's extensions, where middleware can find it.
    fn into_response(self) -> Response {
        let Self(error) = self;
        let code = error.code;
        let mut response = (status(code), Extension(error.clone()), Json(error)).into_response();
        if code == Code::Unauthorized {
            let headers = response.headers_mut();
            headers.append(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            // A stranger may not keep a connection open.
            headers.append(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}

fn status(code: Code) -> StatusCode {
    match code {
        Code::Malformed => StatusCode::BAD_REQUEST,
        Code::Unauthorized => StatusCode::UNAUTHORIZED,
        Code::Forbidden | Code::NodeRemoved => StatusCode::FORBIDDEN,
        Code::NotFound | Code::NoGrant => StatusCode::NOT_FOUND,
        Code::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
        Code::Conflict
        | Code::CannotFit
        | Code::Recalled
        | Code::JobEnded
        | Code::Deadlock
        | Code::KeyReused => StatusCode::CONFLICT,
        Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Code::Invalid => StatusCode::UNPROCESSABLE_ENTITY,
        Code::Busy | Code::OverLimit => StatusCode::TOO_MANY_REQUESTS,
        Code::System => StatusCode::INTERNAL_SERVER_ERROR,
        Code::NoCluster | Code::Unavailable | Code::WrongCertificate => {
            StatusCode::SERVICE_UNAVAILABLE
        }
    }
}

pub fn malformed(cause: impl std::fmt::Display) -> Error {
    let message = format!(
        "the request is malformed: {}",
        shorten(&cause.to_string(), 500)
    );
    Error::new(Code::Malformed, message, "correct it and send it again")
}
