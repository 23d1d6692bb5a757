use weir_client::Home;
use weir_console::block_on;
use weir_console::failure::Outcome;
use weir_protocol::text::count;

use crate::daemon::kube::{Options, serve};
use crate::show;

/// Share a Kubernetes cluster between its namespaces, by deciding whose pod goes next
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir kube --config weir.toml      as deploy/kubernetes.yaml runs it
  weir kube --lift-gates            after `kubectl delete -f deploy/kubernetes.yaml`")]
pub struct Kube {
    /// Let every pod that Weir has gated through, and exit
    #[arg(long, exclusive = true)]
    lift_gates: bool,
    #[command(flatten)]
    options: Options,
}

impl Kube {
    pub fn run(self) -> Outcome {
        if self.lift_gates {
            let lifted = block_on(async {
                let client = weir_kube::connect().await?;
                weir_kube::lift_every_gate(client).await
            })??;
            show::note(&format!("lifted {}", count(lifted, "gate")));
        } else {
            serve(&Home::from_env()?, &self.options)?;
        }
        Ok(0)
    }
}
