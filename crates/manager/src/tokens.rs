//! Tasks' tokens. One names a grant and is signed, so nothing is stored for it, and it is void once the grant is.

use hmac::{Hmac, Mac};
use sha2::Sha256;
use weir_api::agent::GrantId;

const PREFIX: &str = "weir-task.";

#[derive(Clone)]
pub struct Signer(Hmac<Sha256>);

impl Signer {
    pub fn new(key: [u8; 32]) -> Self {
        Self(Hmac::new_from_slice(&key).expect("HMAC takes a key of any length"))
    }

    fn mac(&self, grant: GrantId) -> Hmac<Sha256> {
        self.0.clone().chain_update(grant.to_be_bytes())
    }

    pub fn token(&self, grant: GrantId) -> String {
        format!("{PREFIX}{grant}.{}", hex::encode(self.mac(grant).finalize().into_bytes()))
    }

    pub fn grant_in(&self, token: &str) -> Option<GrantId> {
        let (grant, signature) = token.strip_prefix(PREFIX)?.split_once('.')?;
        let grant = grant.parse().ok()?;
        self.mac(grant).verify_slice(&hex::decode(signature).ok()?).ok().map(|()| grant)
    }
}
