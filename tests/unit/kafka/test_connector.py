import pytest

from streamfit_connectors.kafka.connector import connector_conf, coordinates
from streamfit_connectors.kafka.errors import KafkaSetupError

PACKAGE = "org.apache.spark:spark-sql-kafka-0-10_2.12:3.5.6"
JAR = "spark-sql-kafka-0-10_2.12-3.5.6.jar"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for folder in ("jars", "conf", "extra"):
        (tmp_path / folder).mkdir()
    (tmp_path / "jars" / "spark-core_2.12-3.5.6.jar").touch()
    (tmp_path / "extra" / JAR).touch()
    monkeypatch.setenv("SPARK_HOME", str(tmp_path))
    monkeypatch.delenv("SPARK_CONF_DIR", raising=False)
    monkeypatch.delenv("SPARK_DIST_CLASSPATH", raising=False)
    return tmp_path


def test_a_vendors_build_gets_its_upstream_connector():
    assert coordinates("3.5.6-amzn-0", "2.12.18") == PACKAGE


def test_the_package_for_the_installed_spark_joins_the_users_own():
    assert connector_conf({}) == {"spark.jars.packages": PACKAGE}
    assert connector_conf({"spark.jars.packages": "a:b:1, c:d:2"}) == {"spark.jars.packages": f"a:b:1,c:d:2,{PACKAGE}"}


def test_packages_in_spark_defaults_are_kept(home):
    (home / "conf" / "spark-defaults.conf").write_text("# spark.jars x\nspark.jars.packages  a:b:1,\\\n  c:d:2\n")
    assert connector_conf({}) == {"spark.jars.packages": f"a:b:1,c:d:2,{PACKAGE}"}


def test_supplied_jars_replace_the_download(home):
    conf = connector_conf({"spark.jars": "mine.jar"}, [str(home / "extra"), "hdfs:///k.jar"])
    assert conf == {"spark.jars": f"mine.jar,{home}/extra/{JAR},hdfs:///k.jar"}


def test_a_folder_without_jars_is_refused(home):
    with pytest.raises(KafkaSetupError, match="neither a jar nor a folder of jars"):
        connector_conf({}, [str(home / "conf")])


def test_nothing_is_added_when_spark_has_the_connector(home):
    assert connector_conf({"spark.jars.packages": PACKAGE}) == {}
    assert connector_conf({"spark.jars": f"hdfs:///{JAR}"}) == {}
    assert connector_conf({"spark.driver.extraClassPath": f"{home}/extra/*"}) == {}
    (home / "jars" / JAR).touch()
    assert connector_conf({}) == {}
