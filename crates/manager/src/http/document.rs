//! The OpenAPI document: what the handlers say of themselves, and what holds for all of them.

use axum::Json;
use serde_json::Value;
use utoipa::openapi::path::{Operation, ParameterBuilder, ParameterIn};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Components, Content, Object, Ref, RefOr, ResponseBuilder, Schema, Type};
use weir_protocol::limits::MAX_NAME_BYTES;
use weir_protocol::{Error, Run};

#[derive(utoipa::OpenApi)]
#[openapi(
    info(
        title = "Weir",
        description = "Served on `weir.sock` in the cluster's home, where the kernel says who is \
            calling, and by TLS, where a token does. A job manager that runs as a task sends its \
            `WEIR_TOKEN`. Durations are seconds, and instants are seconds since the Unix epoch.",
    ),
    components(schemas(Error, Run)),
    tags(
        (name = "cluster", description = "The cluster, its groups and its nodes"),
        (name = "jobs", description = "Submitting and following jobs"),
        (name = "administration", description = "Nodes, tokens and backups"),
        (name = "job managers", description = "Request, grant, launch and return"),
    ),
)]
struct Document;

/// Any call may fail with these statuses. Each comes with the codes of its errors.
const ERRORS: [(&str, &str); 9] = [
    ("400", "`malformed`"),
    ("401", "`unauthorized`"),
    ("403", "`forbidden`"),
    ("404", "`not_found` or `no_grant`"),
    (
        "409",
        "`conflict`, `cannot_fit`, `recalled`, `job_ended`, `deadlock` or `key_reused`",
    ),
    ("413", "`too_large`"),
    ("422", "`invalid`"),
    ("429", "`busy`"),
    ("5XX", "`system` or `unavailable`"),
];

pub fn openapi() -> Value {
    let mut document =
        <Document as utoipa::OpenApi>::openapi().merge_from(super::routes().into_openapi());
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("token", bearer);
    flatten_run(components);
    document.security = Some(vec![
        SecurityRequirement::default(),
        SecurityRequirement::new("token", [""; 0]),
    ]);
    for item in document.paths.paths.values_mut() {
        for write in [&mut item.post, &mut item.put].into_iter().flatten() {
            add_idempotency_key(write);
            add_errors(write);
        }
        if let Some(read) = &mut item.get {
            add_errors(read);
        }
    }
    let mut document = serde_json::to_value(document).expect("the document is JSON");
    bound_integers(&mut document);
    document
}

/// Moves the fields of `Run` into `Submission`, as a submission's JSON is one flat object.
fn flatten_run(components: &mut Components) {
    let Some(RefOr::T(Schema::Object(run))) = components.schemas.remove("Run") else {
        unreachable!("the schema of `Run` is an object");
    };
    let Some(RefOr::T(Schema::Object(submission))) = components.schemas.get_mut("Submission")
    else {
        unreachable!("the schema of `Submission` is an object");
    };
    submission.properties.extend(run.properties);
    submission.required.extend(run.required);
}

/// Gives unsigned formats the names that OpenAPI registers, and spells out their bounds, as few
/// tools know them.
fn bound_integers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(bound_integers),
        Value::Object(fields) => {
            let (format, maximum) = match fields.get("format").and_then(Value::as_str) {
                Some("u-int32") => ("uint32", u32::MAX.into()),
                Some("u-int64") => ("uint64", u64::MAX),
                _ => return fields.values_mut().for_each(bound_integers),
            };
            fields.insert("format".into(), format.into());
            fields.entry("maximum").or_insert(maximum.into());
        }
        _ => {}
    }
}

fn add_idempotency_key(operation: &mut Operation) {
    let text = Object::builder()
        .schema_type(Type::String)
        .pattern(Some("^[!-~]([ -~\\t]*[!-~])?$"))
        .max_length(Some(MAX_NAME_BYTES));
    let key = ParameterBuilder::new()
        .name("Idempotency-Key")
        .parameter_in(ParameterIn::Header)
        .schema(Some(text))
        .description(Some(
            "A repeat with the same key, within a day, changes nothing and gets the first answer.",
        ))
        .required(utoipa::openapi::Required::False)
        .build();
    operation
        .parameters
        .get_or_insert_default()
        .push(key.into());
}

fn add_errors(operation: &mut Operation) {
    for (status, codes) in ERRORS {
        let content = Content::new(Some(Ref::from_schema_name("Error")));
        let response = ResponseBuilder::new()
            .description(codes)
            .content("application/json", content);
        operation
            .responses
            .responses
            .insert(status.into(), response.build().into());
    }
}

/// This document
#[utoipa::path(
    get, path = "/v1/openapi.json", tag = "cluster",
    responses((status = OK, description = "OpenAPI 3.1", body = Object)),
)]
pub async fn describe() -> Json<Value> {
    Json(openapi())
}
