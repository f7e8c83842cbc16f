//! Generates the messages, and a typed constant for each RPC. `protox` parses, so no `protoc` is needed.

use std::error::Error;
use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;
use prost_build::{Config, Service, ServiceGenerator};

/// Fields of `muster.v1` whose JSON differs from serde's default, and the function in `json.rs` that writes each.
const JSON_FORMS: &[(&str, &[&str])] = &[
    ("quantities", &["Node.total", "Node.available", "Status.total", "Status.available"]),
    ("quantities", &["RunSpec.resources", "NearestMiss.free"]),
    ("word::<NodeKind, _>", &["Node.kind"]),
    ("word::<NodeState, _>", &["Node.state"]),
    ("word::<DeathCause, _>", &["Death.cause"]),
    ("word::<RunState, _>", &["Run.state"]),
    ("word::<Strategy, _>", &["RunSpec.strategy"]),
    ("word::<Verdict, _>", &["Explanation.verdict"]),
    ("word::<ReportingMode, _>", &["Status.reporting", "SwitchReportingRequest.mode"]),
    ("text", &["KeyChange.key"]),
];

const JSON_MESSAGES: &str = "Node Usage Death FailedPoll Run RunSpec Status PollerStatus StoreStatus TableUse \
    Explanation NearestMiss Event KeyChange SwitchReportingRequest";

fn main() -> Result<(), Box<dyn Error>> {
    let api = compile(&["muster/v1"])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("muster.v1.bin"), api.encode_to_vec())?;

    let mut config = Config::new();
    config.bytes(["."]).btree_map(["."]).service_generator(Box::new(MethodConstants));
    for message in JSON_MESSAGES.split_whitespace() {
        config.message_attribute(format!(".muster.v1.{message}"), "#[derive(serde::Serialize)]");
    }
    for (function, fields) in JSON_FORMS {
        for field in *fields {
            let attribute = format!("#[serde(serialize_with = \"crate::json::{function}\")]");
            config.field_attribute(format!(".muster.v1.{field}"), attribute);
        }
    }
    config
        .enum_attribute(".muster.v1.Event.change", "#[derive(serde::Serialize)] #[serde(rename_all = \"lowercase\")]")
        .field_attribute("Event.change", "#[serde(flatten)]")
        .field_attribute(".muster.v1.RunSpec.env", "#[serde(skip)]")
        .compile_fds(compile(&["muster/v1", "muster/store", "ray"])?)?;
    Ok(())
}

fn compile(folders: &[&str]) -> Result<protox::prost_reflect::prost_types::FileDescriptorSet, Box<dyn Error>> {
    let mut files = Vec::new();
    for folder in folders {
        println!("cargo::rerun-if-changed={folder}");
        for entry in fs::read_dir(folder)? {
            files.push(entry?.path());
        }
    }
    files.sort();
    Ok(protox::compile(files, ["."])?)
}

/// Writes `pub mod kv { pub const GET: Method<GetRequest, GetReply> = … }` for the service `Kv`.
struct MethodConstants;

impl ServiceGenerator for MethodConstants {
    fn generate(&mut self, service: Service, code: &mut String) {
        let mut module = String::new();
        for letter in service.name.chars() {
            if letter.is_uppercase() && !module.is_empty() {
                module.push('_');
            }
            module.push(letter.to_ascii_lowercase());
        }
        let _ = writeln!(code, "pub mod {module} {{");
        for method in &service.methods {
            method.comments.append_with_indent(1, code);
            let _ = writeln!(
                code,
                "pub const {}: crate::Method<super::{}, super::{}> = crate::Method::at(\"/{}.{}/{}\");",
                method.name.to_uppercase(),
                method.input_type,
                method.output_type,
                service.package,
                service.proto_name,
                method.proto_name,
            );
        }
        code.push_str("}\n");
    }
}
