//! Records as lines of JSON in Ray's log directory: its export events, and the deaths in `event_GCS.log`.
//!
//! An export event is in protobuf's JSON form, where bytes are base64 and 64-bit numbers are strings.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, Write};
use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use muster_common::Time;
use muster_common::id::Id;
use muster_proto::ray::actor_death_cause::Context;
use muster_proto::ray::node_death_info::Reason;
use muster_proto::ray::*;
use prost::Message;
use serde_json::{Value, json};

use super::Record;
use crate::config::EventsConfig;
use crate::ids::NodeId;
use crate::rotation::RotatingFile;
use crate::wire::missed_heartbeats;

const FILE_BYTES: u64 = 100 << 20;
const BACKUPS: usize = 20;

pub struct EventFiles {
    directory: PathBuf,
    config: EventsConfig,
    open: HashMap<String, RotatingFile>,
}

pub fn is_written(record: &Record, config: &EventsConfig) -> bool {
    export_kind(record, config).is_some() || lost_node(record, config).is_some()
}

fn export_kind(record: &Record, config: &EventsConfig) -> Option<&'static str> {
    let kind = match record {
        Record::Node(_) => "EXPORT_NODE",
        Record::Job(_) => "EXPORT_DRIVER_JOB",
        Record::Actor { .. } => "EXPORT_ACTOR",
        Record::NodeDraining(_) | Record::Worker(_) => return None,
    };
    config.exported.contains(&kind).then_some(kind)
}

fn lost_node<'a>(record: &'a Record, config: &EventsConfig) -> Option<&'a GcsNodeInfo> {
    let Record::Node(node) = record else { return None };
    (config.logs_deaths && node.death_info.as_ref()?.reason() == Reason::UnexpectedTermination).then_some(node)
}

impl EventFiles {
    pub fn new(directory: PathBuf, config: EventsConfig) -> Self {
        Self { directory, config, open: HashMap::new() }
    }

    pub fn write(&mut self, records: &[(Record, Time)]) -> io::Result<()> {
        for (record, time) in records {
            if let Some(kind) = export_kind(record, &self.config) {
                let event = json!({"source_type": kind, "event_data": exported(record)});
                self.append(format!("export_events/event_{kind}.log"), event, *time)?;
            }
            if let Some(node) = lost_node(record, &self.config) {
                self.append("events/event_GCS.log".into(), node_removed(node), *time)?;
            }
        }
        Ok(())
    }

    fn append(&mut self, name: String, mut event: Value, time: Time) -> io::Result<()> {
        event["event_id"] = Id::<18, 'e'>::random().to_string().into();
        event["timestamp"] = (time.unix_ms() / 1000).into();
        let file = match self.open.entry(name) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(slot) => {
                let file = RotatingFile::open(self.directory.join(slot.key()), FILE_BYTES, BACKUPS)?;
                slot.insert(file)
            }
        };
        file.write_all(format!("{event}\n").as_bytes())
    }
}

fn node_removed(node: &GcsNodeInfo) -> Value {
    let id = NodeId::parse(&node.node_id).unwrap_or(NodeId::NIL);
    json!({
        "source_type": "GCS",
        "severity": "ERROR",
        "label": "RAY_NODE_REMOVED",
        "message": missed_heartbeats(id, node),
        "host_name": rustix::system::uname().nodename().to_string_lossy(),
        "pid": std::process::id().to_string(),
        "custom_fields": {"node_id": id.to_string(), "ip": node.node_manager_address},
    })
}

fn exported(record: &Record) -> Value {
    match record {
        Record::Node(node) | Record::NodeDraining(node) => of_node(node),
        Record::Job(job) => of_job(job),
        Record::Actor { record, .. } => of_actor(record),
        Record::Worker(_) => Value::Null,
    }
}

fn of_node(node: &GcsNodeInfo) -> Value {
    let mut data = json!({
        "node_id": STANDARD.encode(&node.node_id),
        "node_manager_address": node.node_manager_address,
        "node_name": node.node_name,
        "state": node.state().as_str_name(),
        "resources_total": node.resources_total,
        "labels": node.labels,
        "is_head_node": node.is_head_node,
        "start_time_ms": node.start_time_ms.to_string(),
        "end_time_ms": node.end_time_ms.to_string(),
    });
    if let Some(death) = &node.death_info {
        data["death_info"] = of_node_death(death);
    }
    data
}

fn of_node_death(death: &NodeDeathInfo) -> Value {
    json!({"reason": death.reason().as_str_name(), "reason_message": death.reason_message})
}

fn of_job(job: &JobTableData) -> Value {
    let config = job.config.clone().unwrap_or_default();
    let RuntimeEnvInfo { serialized_runtime_env, uris, runtime_env_config } =
        config.runtime_env_info.unwrap_or_default();
    let RuntimeEnvUris { working_dir_uri, py_modules_uris } = uris.unwrap_or_default();
    let setup = RuntimeEnvConfig::decode(runtime_env_config.unwrap_or_default()).unwrap_or_default();
    let runtime_env_info = json!({
        "serialized_runtime_env": serialized_runtime_env,
        "uris": {"working_dir_uri": working_dir_uri, "py_modules_uris": py_modules_uris},
        "runtime_env_config": {
            "setup_timeout_seconds": setup.setup_timeout_seconds,
            "eager_install": setup.eager_install,
            "log_files": setup.log_files,
        },
    });
    json!({
        "job_id": STANDARD.encode(&job.job_id),
        "is_dead": job.is_dead,
        "driver_pid": job.driver_pid.to_string(),
        "driver_ip_address": job.driver_address.clone().unwrap_or_default().ip_address,
        "entrypoint": job.entrypoint,
        "start_time": job.start_time.to_string(),
        "end_time": job.end_time.to_string(),
        "config": {"metadata": config.metadata, "runtime_env_info": runtime_env_info},
    })
}

fn of_actor(actor: &ActorTableData) -> Value {
    json!({
        "actor_id": STANDARD.encode(&actor.actor_id),
        "job_id": STANDARD.encode(&actor.job_id),
        "node_id": STANDARD.encode(actor.node_id()),
        "placement_group_id": STANDARD.encode(actor.placement_group_id()),
        "state": actor.state().as_str_name(),
        "is_detached": actor.is_detached,
        "name": actor.name,
        "class_name": actor.class_name,
        "repr_name": actor.repr_name,
        "ray_namespace": actor.ray_namespace,
        "pid": actor.pid,
        "serialized_runtime_env": actor.serialized_runtime_env,
        "required_resources": actor.required_resources,
        "labels": actor.labels,
        "label_selector": actor.label_selector,
        "death_cause": actor.death_cause.as_ref().and_then(|cause| cause.context.as_ref()).map_or(json!({}), of_actor_death),
    })
}

fn of_actor_death(cause: &Context) -> Value {
    match cause {
        Context::CreationTaskFailureContext(exception) => {
            let exception = RayException::decode(exception.clone()).unwrap_or_default();
            json!({"creation_task_failure_context": {
                "language": exception.language().as_str_name(),
                "serialized_exception": STANDARD.encode(&exception.serialized_exception),
                "formatted_exception_string": exception.formatted_exception_string,
            }})
        }
        Context::RuntimeEnvFailedContext(it) => {
            json!({"runtime_env_failed_context": {"error_message": it.error_message}})
        }
        Context::ActorUnschedulableContext(it) => {
            json!({"actor_unschedulable_context": {"error_message": it.error_message}})
        }
        Context::OomContext(it) => {
            json!({"oom_context": {"error_message": it.error_message, "fail_immediately": it.fail_immediately}})
        }
        Context::ActorDiedErrorContext(it) => {
            let mut context = json!({
                "error_message": it.error_message,
                "reason": it.reason().as_str_name(),
                "actor_id": STANDARD.encode(&it.actor_id),
                "owner_id": STANDARD.encode(&it.owner_id),
                "owner_ip_address": it.owner_ip_address,
                "node_ip_address": it.node_ip_address,
                "pid": it.pid,
                "name": it.name,
                "class_name": it.class_name,
                "ray_namespace": it.ray_namespace,
                "never_started": it.never_started,
            });
            if let Some(death) = &it.node_death_info {
                context["node_death_info"] = of_node_death(death);
            }
            json!({"actor_died_error_context": context})
        }
    }
}
