//! A process full of simulated raylets. Each has its own port, and is the real raylet's own service, ledger and
//! membership; only the measurements are made up, and no command is started.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use muster_common::resources::{CPU, MEMORY};
use muster_common::rpc::{Listener, Routes};
use muster_common::tls::Tls;
use muster_common::{Addresses, Labels, Quantity, Resources, Token};
use muster_proto::v1::{TaskResult, Usage};
use muster_raylet::ledger::{Action, Adjustment, Ledger};
use muster_raylet::lineage::Lineage;
use muster_raylet::membership::{Membership, Registration};
use muster_raylet::node::{Executor, Node};
use muster_raylet::service::Service;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};

use super::fleet::{Answer, Order};
use crate::server::dialer;

/// Hung nodes keep their ports only until the GCS is sure to be done with them.
const MOST_HUNG: usize = 1000;
/// How many loopback addresses the fleet is spread over. Past some 7,000 listeners on one, Linux takes a hundred times
/// as long to find a free port.
const HOSTS: u8 = 64;

/// A task ends at once, and any other command when it is stopped.
struct NoProcesses;

impl Executor for NoProcesses {
    fn perform(self: Arc<Self>, node: &Arc<Node>, ledger: &mut Ledger, action: Action) {
        match action {
            Action::Start { task: None, .. } | Action::Adjust(_, Adjustment::Warn | Adjustment::TimeLimit(_)) => {}
            Action::Start { lease, .. } => drop(tokio::spawn(end_batch(node.clone(), lease))),
            Action::Stop(lease) | Action::Adjust(lease, Adjustment::WarnAndStop) => ledger.on_exit(lease, 0, ""),
        }
    }

    fn may_have_started(&self, _: u64) -> bool {
        true
    }
}

/// After the reply that shows the start, as on a real node.
async fn end_batch(node: Arc<Node>, lease: u64) {
    node.record(|ledger| while node.on_task_ended(ledger, lease, TaskResult::default()).is_some() {});
}

struct Raylet {
    node: Arc<Node>,
    address: SocketAddr,
    /// Counts its changes, and is reported as its use of memory.
    mark: u64,
    tasks: JoinSet<()>,
}

impl Raylet {
    async fn start(gcs: &Addresses, token: &Token, tls: bool) -> anyhow::Result<Self> {
        let total = Resources::from_iter([(CPU, Quantity::whole(32)), (MEMORY, Quantity::whole(128 << 30))]);
        let labels = Labels::from([("zone".into(), format!("zone-{}", fastrand::u8(..4)))]);
        let node = Node::new(Ledger::new(total, labels), Lineage::default(), Arc::new(NoProcesses));
        let any_port = SocketAddr::from(([127, 0, 0, fastrand::u8(1..=HOSTS)], 0));
        let mut listener = Listener::bind(&any_port.into()).await?;
        listener.tls = tls.then(Tls::awaiting_identity);
        let address = listener.address;
        let service = Service::new(node.clone(), token.clone());
        let registration = Registration {
            name: format!("sim-{address}"),
            address: address.into(),
            gcs_ip: address.ip(),
            tls,
            issued: listener.tls.clone(),
        };
        let mut membership =
            Membership::new(dialer(token).channel(gcs.clone()), token.clone(), watch::channel(registration).1);
        let mut routes = Routes::default();
        service.add_routes(&mut routes);
        let joining = node.clone();
        let mut tasks = JoinSet::new();
        tasks.spawn(async { listener.serve(routes, service).await });
        tasks.spawn(async move { _ = membership.join_and_stay(&joining).await });
        let mut raylet = Self { node, address, mark: 0, tasks };
        raylet.change();
        Ok(raylet)
    }

    fn change(&mut self) {
        self.mark += 1;
        self.node.ledger().measure(Usage { cpu: (self.mark % 8 * 4) as f64, memory_bytes: self.mark });
    }
}

/// Follows the orders on stdin, until it closes.
pub async fn serve_fleet() -> anyhow::Result<()> {
    let mut raylets = VecDeque::<Raylet>::new();
    let mut hung = VecDeque::new();
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    let mut ticks = interval(Duration::from_secs(1));
    let mut share = 0.0;
    let mut next = 0;
    loop {
        let order = tokio::select! {
            line = orders.next_line() => match line? {
                Some(line) => serde_json::from_str(&line)?,
                None => return Ok(()),
            },
            _ = ticks.tick(), if share > 0.0 => {
                for _ in 0..(raylets.len() as f64 * share).ceil() as usize {
                    next = (next + 1) % raylets.len();
                    raylets[next].change();
                }
                continue;
            }
        };
        let mut answer = Answer::new();
        match order {
            Order::Join { gcs, token, nodes, tls } => {
                let gcs = gcs.parse()?;
                let token = Token::new(&token)?;
                for _ in 0..nodes {
                    raylets.push_back(Raylet::start(&gcs, &token, tls).await?);
                    tokio::task::yield_now().await;
                }
            }
            Order::Change { period, share: changing } => {
                ticks = interval(period);
                share = changing;
                ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            }
            Order::CountTasks => {
                answer.extend(raylets.iter().map(|it| (it.node.id().to_string(), it.node.tasks_ended.load(Relaxed))));
            }
            Order::Freeze => {
                share = 0.0;
                answer.extend(raylets.iter().map(|raylet| (raylet.node.id().to_string(), raylet.mark)));
            }
            Order::Fail { nodes, hang } => {
                for mut raylet in Vec::from_iter(raylets.drain(..nodes.min(raylets.len()))) {
                    raylet.tasks.shutdown().await;
                    answer.insert(raylet.node.id().to_string(), raylet.mark);
                    if hang {
                        hung.push_front(Listener::bind(&raylet.address.into()).await?);
                        hung.truncate(MOST_HUNG);
                    }
                }
            }
        }
        println!("{}", serde_json::to_string(&answer)?);
    }
}
