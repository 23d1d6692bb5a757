//! Reads the labels, annotations and owners of objects.

use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::ResourceExt;

use crate::names::ENABLED;

/// The value of the label with this name, or else of the annotation.
pub fn label_or_annotation<'a>(metadata: &'a ObjectMeta, name: &str) -> Option<&'a str> {
    let label = metadata.labels.as_ref().and_then(|labels| labels.get(name));
    let value = label.or_else(|| metadata.annotations.as_ref()?.get(name))?;
    Some(value.trim())
}

/// A key for something that is in the same namespace as the object with this metadata.
pub fn namespaced_key(metadata: &ObjectMeta, id: &str) -> String {
    let namespace = metadata.namespace.as_deref().unwrap_or_default();
    format!("{namespace}/{id}")
}

pub fn is_yes(value: &str) -> bool {
    ["true", "yes", "1"]
        .iter()
        .any(|yes| value.eq_ignore_ascii_case(yes))
}

/// A value may be neither yes nor no: `weir/gang` can also give the gang's name.
pub fn is_no(value: &str) -> bool {
    ["false", "no", "0", ""]
        .iter()
        .any(|no| value.eq_ignore_ascii_case(no))
}

pub fn controller_of(metadata: &ObjectMeta) -> Option<&OwnerReference> {
    metadata
        .owner_references
        .iter()
        .flatten()
        .find(|owner| owner.controller == Some(true))
}

/// Whether the namespace has opted in, so that Weir manages its pods.
pub fn is_enabled(namespace: &Namespace) -> bool {
    namespace
        .labels()
        .get(ENABLED)
        .is_some_and(|value| value == "true")
}
