//! What users are told when the store fails.

use std::fmt::Display;
use std::path::Path;

use rusqlite::ErrorCode;
use weir_protocol::{Code, Error};

pub fn damaged(path: &Path, how: impl Display) -> Error {
    Error::new(
        Code::System,
        format!("the store {} is damaged: {how}", path.display()),
        "put back a backup with `weir restore FILE`, or move the home away to start with no jobs",
    )
}

/// An error with no code of SQLite's means that a row was missing or could not be read.
pub fn explain(path: &Path, cause: rusqlite::Error) -> Error {
    match cause.sqlite_error_code() {
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) | None => damaged(path, cause),
        Some(_) => Error::new(
            Code::System,
            format!("cannot use the store {}: {cause}", path.display()),
            "nothing was changed; check the free space there and the file's permissions",
        ),
    }
}
